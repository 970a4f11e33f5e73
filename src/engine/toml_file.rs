//! Edits to someone else's TOML that can be taken back.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use toml_edit::{Decor, DocumentMut, Item, Table, TableLike, Value};

use crate::text::line_at;

/// After a header or a value that is there only for our sake.
const ADDED: &str = " # added by rungpuctl register";
/// After a value that we replaced, and before all that stood there.
const WAS: &str = " # before rungpuctl register: ";

pub struct TomlFile(DocumentMut);

impl TomlFile {
    pub fn parse(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(|error: toml_edit::TomlError| {
            let line = line_at(text, error.span().unwrap_or_default().start);
            anyhow!("line {line}: {}", error.message())
        })
    }

    /// Another file of the same engine.
    pub fn read(path: &Path) -> Result<Self> {
        let text = super::read(path)?;
        Self::parse(text.trim_start_matches('\u{feff}')).with_context(|| path.display().to_string())
    }

    pub fn text(&self) -> String {
        self.0.to_string()
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.0.as_item(), |item, key| item.get(key))
    }

    /// Adds `item`, unless something is there.
    pub fn add(&mut self, keys: &[&str], mut item: Item) -> Result<()> {
        let (key, parents) = keys.split_last().context("a key is needed")?;
        let parent = self.table(parents)?;
        match parent {
            _ if parent.get(key).is_some() => return Ok(()),
            Item::Table(table) => {
                // A header that was not written must be, once there is a value beneath it.
                if item.is_value()
                    && table.is_implicit()
                    && !table.is_dotted()
                    && !parents.is_empty()
                {
                    table.set_implicit(false);
                    table.decor_mut().set_suffix(ADDED);
                }
                decor_mut(&mut item).into_iter().for_each(|decor| decor.set_suffix(ADDED));
            }
            // An inline table has no room for a comment.
            _ => {}
        }
        parent.as_table_like_mut().and_then(|table| table.insert(key, item));
        Ok(())
    }

    /// Makes us the runtime that this key names.
    pub fn set_default(&mut self, keys: &[&str], ours: &str) -> Result<()> {
        let (_, parents) = keys.split_last().context("a key is needed")?;
        let inline = self.get(parents).is_some_and(Item::is_inline_table);
        match self.get_mut(keys).and_then(Item::as_value_mut) {
            Some(value) if value.as_str() == Some(ours) => {}
            Some(_) if inline => {
                let key = keys.join(".");
                anyhow::bail!(
                    "{key} is in an inline table, where its old value cannot be noted; set it by \
                     hand"
                )
            }
            Some(value) => {
                let old = value.to_string();
                let blanks = old.strip_suffix(old.trim_start()).unwrap_or_default();
                *value = Value::from(ours).decorated(blanks, format!("{WAS}{}", old.trim_start()));
            }
            None => self.add(keys, toml_edit::value(ours))?,
        }
        Ok(())
    }

    /// What this key named before it named us, or else what it names.
    pub fn default_before_us(&self, keys: &[&str], ours: &str) -> Option<String> {
        let value = self.get(keys)?.as_value()?;
        let name = if value.as_str() == Some(ours) { earlier(value)? } else { value.clone() };
        name.as_str().map(str::to_owned)
    }

    pub fn restore_default(&mut self, keys: &[&str], ours: &str) {
        let current = self.get_mut(keys).and_then(Item::as_value_mut);
        let Some(value) = current.filter(|value| value.as_str() == Some(ours)) else { return };
        match earlier(value) {
            Some(mut old) => {
                old.decor_mut().set_prefix(value.decor().prefix().cloned().unwrap_or_default());
                *value = old;
            }
            None => self.remove(keys),
        }
    }

    /// Removes an item, and the tables above it that were there only for its sake.
    pub fn remove(&mut self, keys: &[&str]) {
        let Some((key, parents)) = keys.split_last() else { return };
        let Some(parent) = self.get_mut(parents) else { return };
        parent.as_table_like_mut().and_then(|table| table.remove(key));
        let Some(table) = parent.as_table_mut() else { return };
        if is_added(table.decor()) && table.get_values().is_empty() {
            table.set_implicit(true);
        }
        if table.is_implicit() && table.is_empty() {
            self.remove(parents);
        }
    }

    pub fn was_added(&self, keys: &[&str]) -> bool {
        match self.get(keys) {
            Some(Item::Table(table)) => is_added(table.decor()),
            Some(Item::Value(value)) => is_added(value.decor()),
            _ => false,
        }
    }

    /// Indexing would create the missing keys.
    fn get_mut(&mut self, keys: &[&str]) -> Option<&mut Item> {
        keys.iter()
            .try_fold(self.0.as_item_mut(), |item, key| item.as_table_like_mut()?.get_mut(key))
    }

    fn table(&mut self, keys: &[&str]) -> Result<&mut Item> {
        let not_a_table = || format!("{} is not a table", keys.join("."));
        let mut item = self.0.as_item_mut();
        for key in keys {
            let mut new = Table::new();
            new.set_implicit(true);
            let table = item.as_table_like_mut().with_context(not_a_table)?;
            if !table.contains_key(key) {
                table.insert(key, Item::Table(new));
            }
            item = table.get_mut(key).with_context(not_a_table)?;
        }
        Some(item).filter(|item| item.is_table_like()).with_context(not_a_table)
    }
}

/// The settings of a table, without its comments or its place in its file.
pub fn copy(table: &dyn TableLike) -> Table {
    let copy_item = |item: &Item| match (item.as_table_like(), item) {
        (Some(table), _) => Item::Table(copy(table)),
        (None, Item::Value(value)) => Item::Value(value.clone().decorated(" ", "")),
        (None, other) => other.clone(),
    };
    table.iter().map(|(key, item)| (key, copy_item(item))).collect()
}

/// The last of `files` that has these keys, as an engine merges them.
pub fn merged<'a>(files: &[&'a TomlFile], keys: &[&str]) -> Option<&'a Item> {
    files.iter().rev().find_map(|file| file.get(keys))
}

fn earlier(value: &Value) -> Option<Value> {
    let old = value.decor().suffix()?.as_str()?.strip_prefix(WAS)?;
    let line: DocumentMut = format!("key = {old}").parse().ok()?;
    line.get("key")?.as_value().cloned()
}

fn decor_mut(item: &mut Item) -> Option<&mut Decor> {
    match item {
        Item::Table(table) => Some(table.decor_mut()),
        Item::Value(value) => Some(value.decor_mut()),
        _ => None,
    }
}

fn is_added(decor: &Decor) -> bool {
    decor.suffix().and_then(|suffix| suffix.as_str()) == Some(ADDED)
}
