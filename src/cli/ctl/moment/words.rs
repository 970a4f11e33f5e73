//! Reading a moment. A crate reads what `date -d` takes. We first put right the words that it would
//! misread, such as `tomorrow`, which to it has today's time of day.

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{Date, Weekday};
use jiff::{ToSpan, ZonedDateTime};
use rungpu_runtime::text;
use rungpu_runtime::typed::{Ambiguous, span};

use super::seconds;

/// A time that has passed by less than this many seconds still counts as now.
pub const A_MOMENT: u64 = 60;
/// The years that a bare number may stand for.
const YEARS: std::ops::Range<u64> = 1970..2100;
/// No other number that people type is this large.
const FIRST_EPOCH_TIME: u64 = 1_000_000_000;
const MAX_LENGTH: usize = 100;
const ADVICE: &str =
    "a time is a date such as 2026-12-01, '2026-12-01 08:00' or yesterday, or a span such as 7d";
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// Where to look for a moment that could be in the past or the future.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Back,
    Ahead,
}

pub struct Reader {
    now: ZonedDateTime,
    /// From where a time of day, a weekday or a date without a year is looked for.
    origin: ZonedDateTime,
    /// In which direction they are looked for.
    search: Direction,
    /// In which direction a span counts from now.
    direction: Direction,
}

/// How often what was typed comes round.
#[derive(Clone, Copy, PartialEq)]
enum Recurs {
    Never,
    Daily,
    Weekly,
    Yearly,
}

impl Reader {
    pub fn new(now: ZonedDateTime, direction: Direction) -> Self {
        Self { origin: now.clone(), now, search: direction, direction }
    }

    pub fn recurring_after(self, origin: ZonedDateTime) -> Self {
        Self { origin, search: Direction::Ahead, ..self }
    }

    /// In seconds since 1970.
    pub fn read(&self, typed: &str) -> Result<u64> {
        let typed = typed.trim();
        ensure!((1..=MAX_LENGTH).contains(&typed.len()), ADVICE);
        match text::number::<u64>(typed) {
            Some(time) if time >= FIRST_EPOCH_TIME => return Ok(time),
            Some(day) if YEARS.contains(&(day / 10_000)) => {}
            Some(number) => bail!(Self::meanings_of(number)),
            None => {}
        }
        if let Some(time) = self.span_from_now(typed)? {
            return Ok(time);
        }
        let typed = typed.to_lowercase();
        let words = Vec::from_iter(typed.split_whitespace().map(|word| word.trim_end_matches(',')));
        if let Some((zone, rest)) = words.split_last()
            && let Some(time) = self.in_our_zone(rest, zone)
        {
            return Ok(seconds(time.timestamp()));
        }
        Ok(seconds(self.date(&words)?.timestamp()))
    }

    fn meanings_of(number: u64) -> String {
        let (year, month) = (number / 100, number % 100);
        if YEARS.contains(&number) {
            format!("{number} could be a year or a span; write {number}-01-01, or add a unit")
        } else if YEARS.contains(&year) && (1..=12).contains(&month) {
            format!(
                "{number} could be a month or a span; write {year}-{month:02}-01, or add a unit"
            )
        } else {
            let hour =
                if number < 24 { format!(", or {number}:00 for that hour") } else { String::new() };
            format!("{number} has no unit; write {number}d, {number}h or {number}m{hour}")
        }
    }

    /// `7d`, `2 days ago`, `in 2 hours`.
    fn span_from_now(&self, typed: &str) -> Result<Option<u64>> {
        let mut words = Vec::from_iter(typed.split_whitespace());
        let mut direction = self.direction;
        if words.pop_if(|last| last.eq_ignore_ascii_case("ago")).is_some() {
            direction = Direction::Back;
        } else if words.first().is_some_and(|first| first.eq_ignore_ascii_case("in")) {
            words.remove(0);
            direction = Direction::Ahead;
        }
        // Here `9:00:00` is a time of day and `2026-12` a date, whatever they are to Slurm.
        let text = words.join(" ");
        if text.contains([':', '-']) || !text.contains(char::is_alphabetic) {
            return Ok(None);
        }
        let now = seconds(self.now.timestamp());
        match span::parse(&text) {
            Ok(span) if direction == Direction::Back => {
                Ok(Some(now.saturating_sub(span.as_secs())))
            }
            Ok(span) => Ok(Some(now.saturating_add(span.as_secs()))),
            Err(error) if error.is::<Ambiguous>() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// The moment, if `zone` is what our own zone is called then. `CST` is China's as well as
    /// America's.
    fn in_our_zone(&self, words: &[&str], zone: &str) -> Option<ZonedDateTime> {
        let first = self.date(words).ok().filter(|_| !words.is_empty())?;
        // When the clocks go back, one hour comes twice.
        let second =
            first.checked_add(1.hour()).ok().filter(|it| it.datetime() == first.datetime());
        let has_name =
            |time: &ZonedDateTime| time.strftime("%Z").to_string().to_lowercase() == zone;
        [first].into_iter().chain(second).find(has_name)
    }

    fn date(&self, words: &[&str]) -> Result<ZonedDateTime> {
        words.iter().try_for_each(|word| ensure_is_not_misread(word))?;
        ensure_numbers_are_clear(words)?;
        let (text, recurs) = self.spelt_out(words).context(ADVICE)?;
        let parsed = parse_datetime::parse_datetime_at_date(self.origin.clone(), text);
        let time = parsed.ok().and_then(|parsed| parsed.into_zoned()).context(ADVICE)?;

        let [at, origin] = [&time, &self.origin].map(|time| seconds(time.timestamp()));
        let step = match self.search {
            Direction::Back if at > origin => -1,
            // Today's date is not that of next year.
            Direction::Ahead if recurs == Recurs::Yearly => {
                i64::from(time.date() < self.origin.date())
            }
            Direction::Ahead if at + A_MOMENT <= origin => 1,
            _ => 0,
        };
        let shift = match recurs {
            Recurs::Never => 0.days(),
            Recurs::Daily => step.days(),
            Recurs::Weekly => step.weeks(),
            Recurs::Yearly => step.years(),
        };
        let time = time.checked_add(shift).context(ADVICE)?;
        // Our zone's date of a time that names another zone may be another day.
        if let Some(index) = words.iter().find_map(|word| position_among(&WEEKDAYS, word))
            && time.time_zone() == self.now.time_zone()
        {
            let is_that_day = usize::try_from(time.weekday().to_monday_zero_offset()) == Ok(index);
            ensure!(
                is_that_day,
                "{} is a {}; correct the date or the weekday",
                time.date(),
                time.strftime("%A")
            );
        }
        Ok(time)
    }

    /// The same with each word for a day replaced by that day's date.
    fn spelt_out(&self, words: &[&str]) -> Option<(String, Recurs)> {
        let has_year = words.iter().any(|word| has_year_in_it(word));
        let has_month = words.iter().any(|word| position_among(&MONTHS, word).is_some());
        let today = self.now.date();
        let mut recurs = if has_month && !has_year { Recurs::Yearly } else { Recurs::Never };
        let mut spelt: Vec<String> = Vec::new();
        for &word in words {
            if let Some(index) = position_among(&WEEKDAYS, word) {
                let weekday = Weekday::from_monday_zero_offset(index.try_into().ok()?).ok()?;
                let day = match spelt.pop_if(|word| word == "last" || word == "next").as_deref() {
                    // Beside a date, as we print it, it says nothing more.
                    _ if has_year || has_month => continue,
                    Some("last") => today.nth_weekday(-1, weekday).ok()?,
                    Some(_) => today.nth_weekday(1, weekday).ok()?,
                    None => {
                        recurs = Recurs::Weekly;
                        self.nearest(weekday)?
                    }
                };
                spelt.push(day.to_string());
                continue;
            }
            spelt.push(match word {
                "at" => continue,
                "today" => today.to_string(),
                "yesterday" => today.yesterday().ok()?.to_string(),
                "tomorrow" => today.tomorrow().ok()?.to_string(),
                "noon" => "12:00".into(),
                "midnight" => "00:00".into(),
                _ => word.into(),
            });
        }
        if !spelt.is_empty() && spelt.iter().all(|word| is_time_of_day(word) || is_zone(word)) {
            recurs = Recurs::Daily;
        }
        // The crate takes nothing at all for today.
        (!spelt.is_empty()).then(|| (spelt.join(" "), recurs))
    }

    fn nearest(&self, weekday: Weekday) -> Option<Date> {
        let day = self.origin.date();
        let step = if self.search == Direction::Back { -1 } else { 1 };
        if day.weekday() == weekday { Some(day) } else { day.nth_weekday(step, weekday).ok() }
    }
}

/// The crate would take the `1800` of `friday 1800` and the `18` of `Dec 1 18` for years.
fn ensure_numbers_are_clear(words: &[&str]) -> Result<()> {
    let has_day = words.iter().any(|word| {
        position_among(&WEEKDAYS, word).is_some()
            || ["today", "tomorrow", "yesterday"].contains(word)
    });
    let has_month = words.iter().any(|word| position_among(&MONTHS, word).is_some());
    let mut may_be_day_of_month = has_month;
    for (index, word) in words.iter().enumerate() {
        let Some(number) = text::number::<u64>(word) else { continue };
        let is_hour = words.get(index + 1).is_some_and(|next| ["am", "pm"].contains(next));
        let is_year = has_month && YEARS.contains(&number);
        if is_hour || is_year || word.len() > 4 || !has_day && !has_month {
            continue;
        }
        ensure!(
            number <= 31 && std::mem::take(&mut may_be_day_of_month),
            "{word} could be an hour or a year; write an hour as 18:00, and a year as 2026"
        );
    }
    Ok(())
}

fn ensure_is_not_misread(word: &str) -> Result<()> {
    let starts_with_year = word.split('/').next().is_some_and(has_year_in_it);
    ensure!(
        !word.contains('/') || starts_with_year,
        "in {word} the day or the month could come first; write a date as 2026-12-01"
    );
    let is_hour = |part: &str| is_time_of_day(part) && part.matches(':').count() < 2;
    let is_range = word.split_once('-').is_some_and(|(from, _)| is_hour(from));
    ensure!(
        !is_range && word != "-",
        "this is one time and not two; give only the start, or for a zone put a blank before it, \
         as in '9:00 -05:00'"
    );
    // Each single letter is some zone of the military's.
    let letters = word.trim_start_matches(|c: char| c.is_ascii_digit() || c == ':' || c == '.');
    let is_letter = letters.len() == 1 && letters.chars().all(|c| c.is_ascii_alphabetic());
    ensure!(
        !is_letter || letters == "z",
        "{word} is no time of day; write one as 9:00, 21:00 or 9pm"
    );
    Ok(())
}

/// Whether it is such as `9:00`, `9pm`, or one of the two words of `9 pm`.
fn is_time_of_day(word: &str) -> bool {
    let clock = word.strip_suffix("am").or(word.strip_suffix("pm")).unwrap_or(word);
    !word.is_empty()
        && clock.split(':').all(|it| it.len() <= 2 && it.chars().all(|c| c.is_ascii_digit()))
}

/// As `2026`, `2026-12-01` and `20261201` have, and `+0100` has not.
fn has_year_in_it(word: &str) -> bool {
    word.get(..4).and_then(text::number).is_some_and(|year| YEARS.contains(&year))
}

fn is_zone(word: &str) -> bool {
    ["utc", "gmt", "z"].contains(&word)
        || word.starts_with(['+', '-'])
            && is_time_of_day(word.trim_start_matches(['+', '-']).get(..2).unwrap_or("x"))
}

/// Three letters of a name are enough.
fn position_among(names: &[&str], word: &str) -> Option<usize> {
    names.iter().position(|name| word.len() >= 3 && name.starts_with(word))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use jiff::tz::TimeZone;
    use proptest::prelude::*;

    use super::super::{FORMAT, in_utc, timestamp};
    use super::*;

    const SHANGHAI: &str = "CST-8";
    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
    const SAO_PAULO: &str = "<-03>3";

    /// It is Thursday, and 13:00 in Berlin.
    fn reader(zone: &str, direction: Direction) -> Reader {
        let now: Timestamp = "2026-12-10T12:00:00Z".parse().unwrap();
        Reader::new(now.to_zoned_datetime(TimeZone::posix(zone).unwrap()), direction)
    }

    fn in_berlin(reader: &Reader, text: &str) -> String {
        let time = reader.read(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        timestamp(time)
            .to_zoned_datetime(TimeZone::posix(BERLIN).unwrap())
            .strftime("%F %R")
            .to_string()
    }

    #[test]
    fn what_is_taken_for_the_past() {
        for (text, expected) in [
            ("2026-12-01", "2026-12-01 00:00"),
            ("20261201", "2026-12-01 00:00"),
            (" 2026-12-01 08:00 ", "2026-12-01 08:00"),
            ("2026-12-01T08:00Z", "2026-12-01 09:00"),
            ("2026-12-01 08:00 UTC", "2026-12-01 09:00"),
            ("2026-12-01T08:00-02:00", "2026-12-01 11:00"),
            ("2026-12-01 08:00:00-02:00", "2026-12-01 11:00"),
            ("2026-12-01 08:00 -02:00", "2026-12-01 11:00"),
            ("1796112000", "2026-12-01 09:00"),
            ("@1796112000", "2026-12-01 09:00"),
            ("now", "2026-12-10 13:00"),
            ("today", "2026-12-10 00:00"),
            ("Yesterday", "2026-12-09 00:00"),
            ("yesterday 18:00", "2026-12-09 18:00"),
            ("18:00", "2026-12-09 18:00"),
            ("monday", "2026-12-07 00:00"),
            ("thursday", "2026-12-10 00:00"),
            ("last thursday", "2026-12-03 00:00"),
            ("Dec 20", "2025-12-20 00:00"),
            ("7d", "2026-12-03 13:00"),
            ("2 days ago", "2026-12-08 13:00"),
        ] {
            assert_eq!(in_berlin(&reader(BERLIN, Direction::Back), text), expected, "{text}");
        }
    }

    #[test]
    fn what_is_taken_for_the_future() {
        for (text, expected) in [
            ("tomorrow", "2026-12-11 00:00"),
            ("tomorrow at 9:00", "2026-12-11 09:00"),
            ("9pm tomorrow", "2026-12-11 21:00"),
            ("noon", "2026-12-11 12:00"),
            ("13:00", "2026-12-10 13:00"),
            ("9 pm", "2026-12-10 21:00"),
            ("midnight", "2026-12-11 00:00"),
            ("in 2 hours", "2026-12-10 15:00"),
            ("9h", "2026-12-10 22:00"),
            ("1h ago", "2026-12-10 12:00"),
            ("monday 9:00 +0000", "2026-12-14 10:00"),
            ("7:00 UTC", "2026-12-11 08:00"),
            ("Mon 9:00", "2026-12-14 09:00"),
            ("thursday", "2026-12-17 00:00"),
            ("thursday 18:00", "2026-12-10 18:00"),
            ("Feb 1", "2027-02-01 00:00"),
            ("Dec 24, 18:00", "2026-12-24 18:00"),
            ("1 February 2028", "2028-02-01 00:00"),
        ] {
            assert_eq!(in_berlin(&reader(BERLIN, Direction::Ahead), text), expected, "{text}");
        }
    }

    #[test]
    fn an_end_is_looked_for_from_its_start() {
        let start = reader(BERLIN, Direction::Ahead).now.checked_add(4.days()).unwrap();
        let reader = reader(BERLIN, Direction::Ahead).recurring_after(start);
        assert_eq!(in_berlin(&reader, "18:00"), "2026-12-14 18:00");
        assert_eq!(in_berlin(&reader, "friday"), "2026-12-18 00:00");
    }

    #[test]
    fn what_is_refused() {
        for (text, advice) in [
            ("30", "write 30d, 30h or 30m"),
            ("9", "or 9:00 for that hour"),
            ("3M", "write 3m or 90d"),
            ("2026", "write 2026-01-01"),
            ("202612", "write 2026-12-01"),
            ("01/02/2026", "the day or the month could come first"),
            ("tomorrow 9:00-12:00", "one time and not two"),
            ("tomorrow 9-12", "one time and not two"),
            ("9:00 - 12:00", "one time and not two"),
            ("friday 1800", "an hour or a year"),
            ("Dec 1 18", "an hour or a year"),
            ("tuesday 2026-12-07", "is a Monday"),
            ("9:00p", "is no time of day"),
            ("tomorrow 9h", "is no time of day"),
            ("20261301", "a time is a date"),
            ("2026-02-30", "a time is a date"),
            ("soon", "a time is a date"),
            ("at", "a time is a date"),
            (" ", "a time is a date"),
        ] {
            let error = reader(BERLIN, Direction::Ahead).read(text).unwrap_err();
            assert!(error.to_string().contains(advice), "{text}: {error}");
        }
    }

    #[test]
    fn the_hour_that_comes_twice_is_told_by_its_zone() {
        let read = |text| reader(BERLIN, Direction::Back).read(text).unwrap();
        assert_eq!(read("2026-10-25 02:30 CET") - read("2026-10-25 02:30 CEST"), 3600);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_we_print_is_read_back(
            minute in 1440..60_000_000u64,
            zone in prop::sample::select(vec![SHANGHAI, BERLIN, SAO_PAULO]),
            junk in "\\PC{0,20}",
        ) {
            let time = minute * 60;
            let reader = reader(zone, Direction::Back);
            let local = timestamp(time).to_zoned_datetime(TimeZone::posix(zone).unwrap());
            prop_assert_eq!(reader.read(&local.strftime(FORMAT).to_string()).unwrap(), time);
            prop_assert_eq!(reader.read(&in_utc(time)).unwrap(), time);
            prop_assert_eq!(reader.read(&format!("!{junk}")).ok(), None);
        }
    }
}
