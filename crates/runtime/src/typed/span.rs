//! Spans of time: `90s`, `1h 30m`, `1.5h`, `7d`, and Slurm's `2:00:00` and `1-12:00:00`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::Ambiguous;
use crate::text::number;

const MAX_LENGTH: usize = 100;
const FOREVER: &str = "forever";

/// A span that needs its unit, since a wrong guess could end a job.
pub fn parse(text: &str) -> Result<Duration> {
    let text = text.trim();
    match number::<u64>(text) {
        Some(0) => return Ok(Duration::ZERO),
        Some(n) => bail!(Ambiguous(format!(
            "{n} has no unit; write {n}h for hours, {n}m for minutes or {n}s for seconds"
        ))),
        None => {}
    }
    if let Some(n) = text.strip_suffix('M').and_then(|digits| number::<u32>(digits.trim())) {
        let days = u64::from(n) * 30;
        bail!(Ambiguous(format!("{n}M could be minutes or months; write {n}m or {days}d")));
    }
    // After hours or days it can only be minutes.
    let before_m =
        text.strip_suffix('M').filter(|it| it.trim_end().ends_with(|c: char| c.is_ascii_digit()));
    if before_m.is_some_and(|it| !it.contains(['h', 'H', 'd', 'D'])) && with_unit(text).is_ok() {
        bail!(Ambiguous(format!(
            "in {text} the M could be minutes or months; write m for minutes, or give days"
        )));
    }
    with_unit(text)
}

/// How long a job may run or be idle.
pub fn limit(text: &str) -> Result<Duration> {
    let span = parse(text)?;
    ensure!(span.as_secs() > 0, "a time limit is at least a second, such as `90m` or `8h`");
    Ok(span)
}

/// The same, or `forever`.
pub fn limit_or_forever(text: &str) -> Result<Duration> {
    if text.trim().eq_ignore_ascii_case(FOREVER) { Ok(Duration::MAX) } else { limit(text) }
}

/// A timeout, for which a bare number is seconds.
pub fn timeout(text: &str) -> Result<Duration> {
    match number(text.trim()) {
        Some(seconds) => Ok(Duration::from_secs(seconds)),
        None => with_unit(text.trim()),
    }
}

/// The same, or `forever`.
pub fn wait(text: &str) -> Result<Duration> {
    if text.trim().eq_ignore_ascii_case(FOREVER) { Ok(Duration::MAX) } else { timeout(text) }
}

fn with_unit(text: &str) -> Result<Duration> {
    const ADVICE: &str = "a span of time is such as `90s`, `10m`, `1h30m`, `7d` or `2:00:00`";
    ensure!(text.len() <= MAX_LENGTH, ADVICE);
    if let Some((first, second)) = text.split_once(':')
        && let (Some(first), Some(second)) = (number::<u32>(first), number::<u32>(second))
    {
        bail!(
            "{text} could be minutes and seconds, or hours and minutes; write {first}m{second}s or \
             {first}h{second}m"
        );
    }
    let words = as_slurm_writes_it(text).unwrap_or_else(|| completed(&text.to_ascii_lowercase()));
    humantime::parse_duration(&words).ok().context(ADVICE)
}

/// `hours:minutes:seconds`, or `days-hours` with or without minutes and seconds.
fn as_slurm_writes_it(text: &str) -> Option<String> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(it, rest)| (Some(it), rest));
    let parts: Vec<u32> = clock.split(':').map(number).collect::<Option<_>>()?;
    if parts.len() > 3 || days.is_none() && parts.len() < 3 {
        return None;
    }
    let mut words = format!("{}d", number::<u32>(days.unwrap_or("0"))?);
    for (part, unit) in parts.iter().zip(['h', 'm', 's']) {
        words += &format!(" {part}{unit}");
    }
    Some(words)
}

/// Makes `1.5h` of `1,5h`, and `1h30m` of `1h30`.
fn completed(text: &str) -> String {
    let mut text = text.to_owned();
    // With three digits after it, a comma may separate thousands.
    if let Some((_, fraction)) = text.split_once(',')
        && (1..3).contains(&fraction.chars().take_while(char::is_ascii_digit).count())
    {
        text = text.replacen(',', ".", 1);
    }
    let before_digits = text.trim_end_matches(|c: char| c.is_ascii_digit());
    if before_digits.len() < text.len() {
        match before_digits.trim_end().chars().next_back() {
            Some('d') => text.push('h'),
            Some('h') => text.push('m'),
            Some('m') => text.push('s'),
            _ => {}
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::text::Span;

    const HOUR: u64 = 3600;

    #[test]
    fn what_is_taken() {
        for (text, seconds) in [
            ("90s", 90),
            (" 90S ", 90),
            ("3m", 180),
            ("3 min", 180),
            ("8H", 8 * HOUR),
            ("2 days", 48 * HOUR),
            ("1h 30m", 5400),
            ("1H30M", 5400),
            ("1h30", 5400),
            ("1d12", 36 * HOUR),
            ("1.5h", 5400),
            ("1,5h", 5400),
            ("2:00:00", 2 * HOUR),
            ("100:00:30", 100 * HOUR + 30),
            ("1-12", 36 * HOUR),
            ("1-12:30", 36 * HOUR + 1800),
            ("1-12:00:00", 36 * HOUR),
        ] {
            assert_eq!(limit(text).unwrap().as_secs(), seconds, "{text}");
            assert_eq!(wait(text).unwrap().as_secs(), seconds, "{text}");
        }
    }

    #[test]
    fn what_is_refused() {
        for (text, advice, is_ambiguous) in [
            ("2", "write 2h for hours, 2m for minutes or 2s for seconds", true),
            ("3M", "write 3m or 90d", true),
            ("1.5M", "minutes or months", true),
            ("30:00", "write 30m0s or 30h0m", false),
            ("0", "at least a second", false),
            ("500ms", "at least a second", false),
            ("1,000s", "a span of time is such as", false),
            ("1:2:3:4", "a span of time is such as", false),
            ("-1h", "a span of time is such as", false),
            ("forever", "a span of time is such as", false),
            ("soon", "a span of time is such as", false),
            ("", "a span of time is such as", false),
        ] {
            let error = limit(text).unwrap_err();
            assert!(error.to_string().contains(advice), "{text}: {error}");
            assert_eq!(error.is::<Ambiguous>(), is_ambiguous, "{text}");
        }
    }

    #[test]
    fn a_wait_keeps_its_bare_seconds() {
        for (text, seconds) in [("0", 0), ("90", 90), ("10M", 600), ("Forever", u64::MAX)] {
            assert_eq!(wait(text).unwrap().as_secs(), seconds, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_we_print_is_read_back(seconds in 1..100_000_000u64) {
            let shown = Span(Duration::from_secs(seconds)).to_string();
            prop_assert_eq!(Span(limit(&shown).unwrap()).to_string(), shown);
        }

        #[test]
        fn no_text_without_a_unit_is_a_limit(text in "[0-9 .,]{0,12}") {
            prop_assert!(limit(&text).is_err());
        }
    }
}
