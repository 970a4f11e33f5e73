//! Owners: one name, or a list of names, `@groups` and `*`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use rungpu_linux::user::{self, Lookup};

use crate::text;

const MAX_ITEMS: usize = 64;

/// The name of one owner.
pub fn name(text: &str) -> Result<String> {
    let name = text.trim();
    let is_sound = (1..=64).contains(&name.chars().count()) && !name.contains(text::is_unsafe);
    ensure!(is_sound, "an owner is a name of at most 64 printable characters");
    Ok(name.into())
}

/// Names, `@groups`, and `*` for everybody. Case makes no difference to a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Owners(Vec<String>);

impl Owners {
    /// Each item is taken whole, even if it has a comma in it.
    pub fn of_items(items: &[impl AsRef<str>]) -> Result<Self> {
        let items = Vec::from_iter(items.iter().map(|item| item.as_ref().trim().to_owned()));
        ensure!(
            !items.is_empty() && !items.contains(&String::new()),
            "owners are names, `@groups` or `*`"
        );
        Ok(Self(items))
    }

    /// The list that a reservation has stored, as [`fmt::Display`] wrote it.
    pub fn stored(text: &str) -> Self {
        Self(text::items(text).into_iter().map(String::from).collect())
    }

    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// The items that are neither a group nor `*`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.items().filter(|item| *item != "*" && !item.starts_with('@'))
    }

    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.items().filter_map(|item| item.strip_prefix('@'))
    }

    pub fn include(&self, owner: &str) -> bool {
        self.include_by_name(owner) || self.groups().any(|group| user::is_in_group(owner, group))
    }

    fn include_by_name(&self, owner: &str) -> bool {
        let owner = owner.to_lowercase();
        self.items().any(|item| item == "*" || item.to_lowercase() == owner)
    }

    /// The lookups on which [`Self::include`] depends, each as `ann` or `@staff` with its outcome.
    pub fn lookups_for(&self, owner: &str) -> Vec<(String, Lookup)> {
        if self.include_by_name(owner) || self.groups().next().is_none() {
            return Vec::new();
        }
        let mut lookups = vec![(owner.to_lowercase(), user::look_up_user(owner))];
        lookups.extend(self.groups().map(|it| (format!("@{it}"), user::look_up_group(it))));
        lookups
    }

    /// Whether it has each item that the other has.
    pub fn cover(&self, other: &Self) -> bool {
        other.items().all(|item| self.items().any(|own| own.to_lowercase() == item.to_lowercase()))
    }
}

impl FromStr for Owners {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let items: Vec<String> = text::items(text).into_iter().map(name).collect::<Result<_>>()?;
        ensure!(items.len() <= MAX_ITEMS, "a list has at most {MAX_ITEMS} owners; use a `@group`");
        Self::of_items(&items)
    }
}

impl fmt::Display for Owners {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_taken() {
        for (text, owner, is_included) in [
            ("ann", "Ann", true),
            ("ann", "anna", false),
            (" cy , Dee, ", "dee", true),
            ("*", "anybody", true),
            ("@root", "root", true),
            ("@root", "@nobody", false),
            ("@no-such-group", "root", false),
        ] {
            assert_eq!(text.parse::<Owners>().unwrap().include(owner), is_included, "{text}");
        }
    }

    #[test]
    fn what_is_refused() {
        for text in ["", " , ", "a\nb", &"x".repeat(65), &"x,".repeat(65)] {
            assert!(text.parse::<Owners>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_we_store_is_read_back(text in "[a-z@*]{1,5}( ?, ?[a-zA-Z@ ]{0,5}){0,4}") {
            let owners: Owners = text.parse().unwrap();
            prop_assert_eq!(Owners::stored(&owners.to_string()), owners);
        }
    }
}
