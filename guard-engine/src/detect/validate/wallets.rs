//! The addresses of cryptocurrency wallets.

use sha2::{Digest, Sha256};
use sha3::Keccak256;

use super::Candidate;

/// Litecoin, Dogecoin and Tron use Bitcoin's two encodings too.
pub(super) fn bitcoin(candidate: &Candidate<'_>) -> bool {
    let has_checksum = |bytes: Vec<u8>| {
        bytes.len() == 25 && Sha256::digest(Sha256::digest(&bytes[..21]))[..4] == bytes[21..]
    };
    str::from_utf8(candidate.text).is_ok_and(|text| bech32::segwit::decode(text).is_ok())
        || bs58::decode(candidate.text).into_vec().is_ok_and(has_checksum)
}

/// By EIP-55, a letter is a capital where the hash of the address has a high digit.
pub(super) fn ethereum(candidate: &Candidate<'_>) -> bool {
    let address = candidate.text.get(2..).unwrap_or_default();
    let hash = hex::encode(Keccak256::digest(address.to_ascii_lowercase()));
    let mut letters = address.iter().zip(hash.bytes()).filter(|(byte, _)| !byte.is_ascii_digit());
    address.iter().any(u8::is_ascii_uppercase)
        && letters.all(|(letter, digit)| letter.is_ascii_uppercase() == (digit >= b'8'))
}
