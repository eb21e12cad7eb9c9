//! Short digests that are stored, and so must not depend on the platform or the compiler.

use sha2::{Digest, Sha256};

pub fn digest(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_vec(value).expect("digested values have string keys");
    of_bytes(&json)
}

pub fn of_bytes(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes)[..8])
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
