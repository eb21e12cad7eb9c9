//! An outcome's values as bit planes: plane *p* has bit *p* of every world's value. A count that never
//! passes 3 takes two bits a world, and the high planes of a wider one are nearly empty and compress.

use std::ops::Range;

use crate::{BLOCK, Block};

const BLOCK_BYTES: usize = BLOCK / 8;
const SIGN: usize = 15;

/// Each plane with its weight. A world's value is the sum of the weights of the planes in which its
/// bit is set. Bits count from the lowest of each byte.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Planes(pub Vec<(i32, Vec<u8>)>);

#[derive(Debug, Clone, PartialEq)]
pub enum Values {
    Small(Planes),
    Floats(Vec<f64>),
}

/// One outcome over a run of worlds. A plane ends with its last block that has a bit set.
#[derive(Default)]
pub struct Packer {
    planes: [Vec<u8>; 16],
    worlds: usize,
}

impl Packer {
    /// Takes the first `count` values. Only the last block may be short.
    pub fn push(&mut self, block: &Block, count: usize) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the instructions.
            return unsafe { self.push_avx2(block, count) };
        }
        self.push_with(block, count, plane_of);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn push_avx2(&mut self, block: &Block, count: usize) {
        use std::arch::x86_64::{
            _mm_cvtsi32_si128, _mm256_loadu_si256, _mm256_movemask_epi8, _mm256_sll_epi16,
        };
        self.push_with(block, count, |bytes, bit| {
            let (mut plane, shift) = ([0; BLOCK_BYTES], _mm_cvtsi32_si128(7 - bit as i32));
            for (bits, bytes) in
                plane.as_chunks_mut::<4>().0.iter_mut().zip(bytes.as_chunks::<32>().0)
            {
                // SAFETY: `bytes` is 32 bytes long.
                let bytes = unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) };
                *bits = _mm256_movemask_epi8(_mm256_sll_epi16(bytes, shift)).to_le_bytes();
            }
            plane
        });
    }

    #[inline(always)]
    fn push_with(
        &mut self,
        block: &Block,
        count: usize,
        plane_of: impl Fn(&[u8; BLOCK], usize) -> [u8; BLOCK_BYTES],
    ) {
        let mut values = *block;
        values[count..].fill(0);
        let used = values.iter().fold(0, |all, value| all | value) as u16;
        for half in (0..2).filter(|half| (used >> (8 * half)) as u8 != 0) {
            let bytes = values.map(|value| (value >> (8 * half)) as u8);
            for bit in (0..8).filter(|bit| used >> (8 * half + bit) & 1 != 0) {
                let plane = &mut self.planes[8 * half + bit];
                if plane.capacity() == 0 {
                    plane.reserve(crate::simulator::CHUNK as usize / 8);
                }
                plane.resize(self.worlds / 8, 0);
                plane.extend_from_slice(&plane_of(&bytes, bit));
            }
        }
        self.worlds += count;
    }

    /// Joins runs of worlds, all but the last of whole blocks.
    pub fn join(runs: &[&Self]) -> Planes {
        let mut planes: Vec<(i32, Vec<u8>)> = Vec::new();
        let length: usize = runs.iter().map(|run| run.worlds.div_ceil(8)).sum();
        for bit in (0..=SIGN).filter(|&bit| runs.iter().any(|run| !run.planes[bit].is_empty())) {
            let mut plane = Vec::with_capacity(length + BLOCK_BYTES);
            for run in runs {
                let end = plane.len() + run.worlds.div_ceil(8);
                plane.extend_from_slice(&run.planes[bit]);
                plane.resize(end, 0);
            }
            planes.push((i32::from((1u16 << bit) as i16), plane));
        }
        // A negative value sets all the high bits. Where every one of them does, the sign's plane can
        // carry that weight too, which leaves the other plane emptier.
        if let [others @ .., (sign_weight @ ..0, sign)] = &mut planes[..] {
            for (weight, plane) in others {
                if plane.iter().zip(&*sign).all(|(bits, sign)| bits & sign == *sign) {
                    plane.iter_mut().zip(&*sign).for_each(|(bits, sign)| *bits ^= sign);
                    *sign_weight += *weight;
                }
            }
            planes.retain(|(_, plane)| plane.iter().any(|bits| *bits != 0));
        }
        Planes(planes)
    }
}

/// The multiplication gathers one bit from each of eight bytes.
fn plane_of(bytes: &[u8; BLOCK], bit: usize) -> [u8; BLOCK_BYTES] {
    std::array::from_fn(|at| {
        let bits = u64::from_le_bytes(bytes.as_chunks().0[at]) >> bit & 0x0101_0101_0101_0101;
        (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    })
}

/// For each byte, all ones in the places of its set bits.
static SPREAD: [[i16; 8]; 256] = {
    let (mut table, mut at) = ([[0; 8]; 256], 0);
    while at < 256 * 8 {
        table[at / 8][at % 8] = -(((at / 8) >> (at % 8) & 1) as i16);
        at += 1;
    }
    table
};

impl Planes {
    /// `sums` is for the worlds from `first` on. Both ends are multiples of eight.
    pub fn add_to(&self, first: usize, sums: &mut [i16]) {
        for (weight, plane) in &self.0 {
            for (sums, byte) in sums.as_chunks_mut::<8>().0.iter_mut().zip(&plane[first / 8..]) {
                let spread = &SPREAD[usize::from(*byte)];
                *sums =
                    std::array::from_fn(|at| sums[at].wrapping_add(spread[at] & *weight as i16));
            }
        }
    }
}

impl Values {
    /// Packs them if that loses nothing.
    pub fn of(floats: Vec<f64>) -> Self {
        let mut packer = Packer::default();
        if floats.iter().any(|value| f64::from(*value as i16).to_bits() != value.to_bits()) {
            return Self::Floats(floats);
        }
        for block in floats.chunks(BLOCK) {
            packer.push(
                &std::array::from_fn(|at| block.get(at).map_or(0, |value| *value as i16)),
                block.len(),
            );
        }
        Self::Small(Packer::join(&[&packer]))
    }

    /// The range starts at a multiple of eight.
    pub fn floats(&self, worlds: Range<usize>) -> Vec<f64> {
        match self {
            Self::Floats(floats) => floats[worlds].to_vec(),
            Self::Small(planes) => {
                let mut values = vec![0; worlds.len().next_multiple_of(8)];
                planes.add_to(worlds.start, &mut values);
                values[..worlds.len()].iter().map(|value| f64::from(*value)).collect()
            }
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.len() * 8,
            Self::Small(small) => small.0.iter().map(|(_, plane)| plane.len()).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_values_come_back_exactly_with_or_without_vector_instructions() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (low, high) = [(0, 1), (-3, 200), (-32768, 32767), (5, 5)][random.usize(..4)];
            let values: Vec<i16> =
                (0..random.usize(1..900)).map(|_| random.i16(low..=high)).collect();
            let [mut chosen, mut plain] = [Packer::default(), Packer::default()];
            for block in values.chunks(BLOCK) {
                let padded = std::array::from_fn(|at| block.get(at).copied().unwrap_or(77));
                chosen.push(&padded, block.len());
                plain.push_with(&padded, block.len(), plane_of);
            }
            let planes = Packer::join(&[&chosen]);
            assert_eq!(planes, Packer::join(&[&plain]));
            assert_eq!(
                Values::Small(planes).floats(0..values.len()),
                Vec::from_iter(values.into_iter().map(f64::from))
            );
        }
    }
}
