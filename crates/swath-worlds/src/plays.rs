//! The plays of one game in a run of worlds, column by column.

use swath_clickhouse::sql::{list, literal};
use swath_core::report::Rows;

use crate::store::{put_length, put_text};

pub struct PlayColumn {
    pub name: &'static str,
    pub kind: PlayKind,
}

pub enum PlayKind {
    Byte,
    SignedByte,
    Short,
    /// The value is a position in the list, of at most 127 words.
    Word(Vec<String>),
}

impl PlayColumn {
    pub(crate) fn sql_type(&self) -> String {
        match &self.kind {
            PlayKind::Byte => "UInt8".to_owned(),
            PlayKind::SignedByte => "Int8".to_owned(),
            PlayKind::Short => "Int16".to_owned(),
            PlayKind::Word(words) => format!(
                "Enum8({})",
                list(
                    words.iter().enumerate().map(|(at, word)| format!("{} = {at}", literal(word)))
                )
            ),
        }
    }
}

#[derive(Default)]
pub struct Plays {
    worlds: Vec<u32>,
    sequence: Vec<u16>,
    /// Row after row.
    values: Vec<i16>,
}

impl Plays {
    /// `values` has one for each of the model's columns.
    #[inline]
    pub fn push(&mut self, world: u32, values: &[i16]) {
        let before = self.sequence.last().filter(|_| self.worlds.last() == Some(&world));
        self.sequence.push(before.map_or(1, |before| before + 1));
        self.worlds.push(world);
        self.values.extend_from_slice(values);
    }

    pub fn count(&self) -> u64 {
        self.worlds.len() as u64
    }

    pub(crate) fn rows(&self, columns: &[PlayColumn]) -> Rows {
        let cell = |(column, value): (&PlayColumn, &i16)| match &column.kind {
            PlayKind::Word(words) => words.get(*value as usize).cloned(),
            _ => Some(value.to_string()),
        };
        let rows = self.values.chunks(columns.len().max(1)).zip(&self.sequence);
        Rows {
            columns: ["play_sequence"]
                .into_iter()
                .chain(columns.iter().map(|column| column.name))
                .map(Into::into)
                .collect(),
            rows: rows
                .map(|(row, at)| {
                    [Some(at.to_string())]
                        .into_iter()
                        .chain(columns.iter().zip(row).map(cell))
                        .collect()
                })
                .collect(),
        }
    }

    /// Moves the rows into `columns`, while they are still in the cache.
    pub(crate) fn drain_into(&mut self, block: &mut NativeBlock, columns: &[PlayColumn]) {
        block.rows += self.count();
        block.columns.resize(columns.len() + 2, Vec::new());
        block.columns[0].extend(self.worlds.drain(..).flat_map(u32::to_le_bytes));
        block.columns[1].extend(self.sequence.drain(..).flat_map(u16::to_le_bytes));
        for (at, (column, bytes)) in columns.iter().zip(&mut block.columns[2..]).enumerate() {
            let values = self.values.chunks_exact(columns.len()).map(|row| row[at]);
            match column.kind {
                PlayKind::Short => bytes.extend(values.flat_map(i16::to_le_bytes)),
                _ => bytes.extend(values.map(|value| value as u8)),
            }
        }
        self.values.clear();
    }
}

/// Plays in ClickHouse's own format, which it stores without parsing.
#[derive(Default)]
pub(crate) struct NativeBlock {
    pub rows: u64,
    columns: Vec<Vec<u8>>,
}

impl NativeBlock {
    pub fn encode(self, columns: &[PlayColumn], run: u32, labels: [(&str, &str); 2]) -> Vec<u8> {
        let rows = self.rows as usize;
        let mut out =
            Vec::with_capacity(self.columns.iter().map(Vec::len).sum::<usize>() + rows * 6 + 4096);
        put_length(&mut out, self.columns.len() + 3);
        put_length(&mut out, rows);
        for (name, label) in labels {
            [name, "LowCardinality(String)"]
                .iter()
                .for_each(|text| put_text(&mut out, text.as_bytes()));
            // The version, one-byte indexes into the block's own dictionary, and its one entry.
            out.extend([1u64, 0x600, 1].into_iter().flat_map(u64::to_le_bytes));
            put_text(&mut out, label.as_bytes());
            out.extend(self.rows.to_le_bytes());
            out.resize(out.len() + rows, 0);
        }
        let own = [("run", "UInt32"), ("world_id", "UInt32"), ("play_sequence", "UInt16")]
            .map(|(name, kind)| (name, kind.to_owned()));
        let headings =
            own.into_iter().chain(columns.iter().map(|column| (column.name, column.sql_type())));
        for ((name, kind), bytes) in
            headings.zip([run.to_le_bytes().repeat(rows)].into_iter().chain(self.columns))
        {
            [name, &kind].iter().for_each(|text| put_text(&mut out, text.as_bytes()));
            out.extend_from_slice(&bytes);
        }
        out
    }
}
