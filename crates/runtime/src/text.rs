//! Text as people type and save it, and as we show it back to them.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::time::Duration;

pub use rungpu_linux::text::{decode, field, number};

/// The start of a text, for storing what a user or an image has chosen.
pub fn cut(text: &str, characters: usize) -> String {
    text.chars().take(characters).collect()
}

/// The items between commas, without blanks around them and without the empty ones.
pub fn items(text: &str) -> Vec<&str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// Shows a duration as far as that says enough: `59s`, `4m`, `2h 30m`, `71h`, `6d 23h`.
pub struct Span(pub Duration);

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // A limit of 8h that was set a moment ago still reads `8h`.
        let seconds = self.0.saturating_add(Duration::from_millis(500)).as_secs();
        let minutes = seconds / 60;
        let hours = minutes / 60;
        match seconds {
            ..120 => write!(f, "{seconds}s"),
            _ if minutes < 120 => write!(f, "{minutes}m"),
            _ if hours < 10 && !minutes.is_multiple_of(60) => {
                write!(f, "{hours}h {}m", minutes % 60)
            }
            _ if hours < 100 => write!(f, "{hours}h"),
            _ if hours.is_multiple_of(24) => write!(f, "{}d", hours / 24),
            _ => write!(f, "{}d {}h", hours / 24, hours % 24),
        }
    }
}

/// The ending of a noun that follows this number.
pub fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// The number of the line that has the byte at `offset`, from 1.
pub fn line_at(text: impl AsRef<[u8]>, offset: usize) -> usize {
    text.as_ref().iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1
}

/// The valid word that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect();
    let distance =
        |other: &&str| strsim::damerau_levenshtein(&word.to_lowercase(), &other.to_lowercase());
    valid.into_iter().min_by_key(distance)
}

/// Joins sorted numbers, and runs of them as ranges: `0-2,5`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut runs: Vec<(u32, u32)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if last.checked_add(1) == Some(number) => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let show = |&(first, last): &(u32, u32)| match first == last {
        true => first.to_string(),
        false => format!("{first}-{last}"),
    };
    runs.iter().map(show).collect::<Vec<_>>().join(",")
}

/// Text as one word of a command that a person will paste into a shell.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/.,_-".contains(c);
    if text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', "'\\''")).into()
    }
}

/// Whether a character can drive a terminal, break a line, or reorder the text around it.
pub fn is_unsafe(c: char) -> bool {
    let marks = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    c.is_control() || marks || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON that cannot drive a terminal. JSON itself escapes only what is below a blank, and the
/// other such characters can stand only inside a string.
pub fn safe_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c >= ' ' && is_unsafe(c) {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Shows someone else's text in a message: quoted, escaped and cut to a readable length.
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown: String = self.0.chars().take(80).collect();
        let cut = if shown.len() < self.0.len() { "..." } else { "" };
        write!(f, "{shown:?}{cut}")
    }
}

/// Shows text with its control characters escaped, so that it can neither forge a line of a
/// log nor drive a terminal.
pub struct OneLine<'a>(pub &'a str);

impl Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_unsafe(c) {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn ranges_join_runs() {
        assert_eq!(ranges([0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
    }

    #[test]
    fn a_span_hides_less_than_an_hour() {
        const HOUR: u64 = 3600;
        for (seconds, shown) in [
            (119, "119s"),
            (HOUR, "60m"),
            (2 * HOUR + 1800, "2h 30m"),
            (8 * HOUR, "8h"),
            (71 * HOUR + 59, "71h"),
            (167 * HOUR, "6d 23h"),
            (168 * HOUR, "7d"),
        ] {
            assert_eq!(Span(Duration::from_secs(seconds)).to_string(), shown);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_byte_order_mark_changes_nothing(text in "[a-z]\\PC*") {
            let marked = format!("\u{feff}{text}");
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
                prop_assert_eq!(decode(bytes), text.as_str());
            }
        }

        #[test]
        fn shown_text_has_no_control_characters(text in "(?s).*") {
            let shown = format!("{}{}", Quoted(&text), OneLine(&text));
            prop_assert!(!shown.contains(char::is_control));
        }
    }
}
