//! Which job a person means by what they have typed, whether that job waits, runs or has ended.

use super::ledger::Entry;
use crate::request::Token;

/// All that a lease can be called.
pub struct Names<'a> {
    pub label: &'a str,
    pub container_id: Option<&'a str>,
    pub job: Token,
    pub lease: Token,
}

/// The better match is the greater.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Match {
    StartOfContainerId,
    Whole,
}

impl<'a> Names<'a> {
    pub fn of(entry: &'a Entry) -> Self {
        Self {
            label: entry.label(),
            container_id: entry.container_id(),
            job: entry.job_id(),
            lease: entry.token(),
        }
    }

    pub fn matches(&self, typed: &str) -> Option<Match> {
        let is_token =
            Token::parse(typed).is_some_and(|token| token == self.job || token == self.lease);
        if self.label == typed
            || self.container_id == Some(typed)
            || is_token
            || self.job.short_id() == typed
        {
            return Some(Match::Whole);
        }
        // A small number is more likely a GPU.
        let may_be_gpu = typed.len() <= 3 && typed.bytes().all(|byte| byte.is_ascii_digit());
        let begins_id = self.container_id.is_some_and(|id| id.starts_with(typed));
        (begins_id && !may_be_gpu).then_some(Match::StartOfContainerId)
    }
}

/// Those of the items that match best, and how well that is.
pub fn best<T>(
    items: impl IntoIterator<Item = T>,
    matches: impl Fn(&T) -> Option<Match>,
) -> (Vec<T>, Option<Match>) {
    let mut items = Vec::from_iter(items);
    let best = items.iter().filter_map(&matches).max();
    items.retain(|item| best.is_some() && matches(item) == best);
    (items, best)
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: Token = Token(0xabc_def1 << 32);

    fn names<'a>(label: &'a str, container_id: &'a str) -> Names<'a> {
        Names { label, container_id: Some(container_id), job: JOB, lease: Token(7) }
    }

    #[test]
    fn a_lease_answers_to_its_name_and_to_each_id() {
        let lease = names("train", "123f00");
        for typed in ["train", "123f00", "abcdef1", &JOB.to_string(), &Token(7).to_string()] {
            assert_eq!(lease.matches(typed), Some(Match::Whole), "{typed}");
        }
        assert_eq!(lease.matches("123f"), Some(Match::StartOfContainerId));
        for typed in ["", "tra", "123", "abcdef"] {
            assert_eq!(lease.matches(typed), None, "{typed}");
        }
    }

    #[test]
    fn a_name_hides_the_ids_that_begin_like_it() {
        let leases = [names("web", "db12"), names("db", "ffff"), names("db", "eeee")];
        let labels = |typed| {
            let (found, _) = best(&leases, |lease| lease.matches(typed));
            Vec::from_iter(found.iter().map(|lease| lease.label))
        };
        assert_eq!(labels("db"), ["db", "db"]);
        assert_eq!(labels("db1"), ["web"]);
        assert!(labels("nothing").is_empty());
    }
}
