//! Text as the kernel prints it, and as people save it.

use std::borrow::Cow;

/// Decodes a text file: UTF-8, or what its byte order mark says.
///
/// Invalid bytes become U+FFFD, as they do in the runtimes' JSON readers.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Parses plain digits. `str::parse` would also take a sign.
pub fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| text.parse().ok())?
}

/// The value of `key` in the `Key: value` lines of a procfs file.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|pair| pair.0 == key).map(|pair| pair.1.trim())
}
