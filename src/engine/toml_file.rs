//! An engine's TOML file, with the comments by which our edits can be taken back.

use std::path::Path;

use anyhow::{Context, Result};
use toml_edit::{Item, Value};

use super::saved::{Change, Saved};
use super::toml_text::{Statement, TomlText, dotted, tables_above};

/// After a header or a value that is there only for our sake.
const ADDED: &str = " # added by rungpuctl register";
/// After a value that we replaced, and before all that stood there.
const WAS: &str = " # before rungpuctl register: ";

pub struct TomlFile {
    saved: Saved,
    toml: TomlText,
    /// The engine would not start without the file, even if it is empty.
    pub must_exist: bool,
}

impl TomlFile {
    pub fn read(path: &Path) -> Result<Self> {
        let saved = Saved::read(path)?;
        let toml = TomlText::parse(saved.text()).with_context(|| saved.left_alone())?;
        Ok(Self { saved, toml, must_exist: false })
    }

    pub fn path(&self) -> &Path {
        &self.saved.path
    }

    pub fn toml(&self) -> &TomlText {
        &self.toml
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        self.toml.get(keys)
    }

    /// The keys of a table, or none if there is no such table.
    pub fn keys(&self, table: &[&str]) -> Vec<&str> {
        let table = self.get(table).and_then(Item::as_table_like);
        table.into_iter().flat_map(|table| table.iter()).map(|(key, _)| key).collect()
    }

    pub fn into_change(self) -> Option<Change> {
        self.saved.change_to(self.toml.text(), self.must_exist)
    }

    /// Adds `item`, unless something is there.
    pub fn add(&mut self, keys: &[&str], item: &Item) -> Result<()> {
        let is_missing = self.get(keys).is_none();
        self.edit(|toml| if is_missing { toml.insert(keys, item, ADDED) } else { Ok(()) })
    }

    pub fn push(&mut self, keys: &[&str], item: &str) -> Result<()> {
        self.edit(|toml| toml.push(keys, item, ADDED))
    }

    /// Sets a value for good.
    pub fn overwrite(&mut self, keys: &[&str], value: Value) -> Result<()> {
        self.edit(|toml| toml.set(keys, value, ADDED))
    }

    /// Sets a value, and notes the old one beside it.
    pub fn replace(&mut self, keys: &[&str], value: Value) -> Result<()> {
        if self.get(keys).is_none() {
            return self.add(keys, &Item::Value(value));
        }
        self.edit(|toml| {
            let old = toml.source(keys).filter(|(old, _)| !old.contains('\n'));
            let (old, comment) = old.with_context(|| {
                format!(
                    "{} is not on a line of its own, so its old value cannot be noted beside it; \
                     set it to {value} by hand",
                    dotted(keys)
                )
            })?;
            toml.set_source(keys, &format!("{value}{WAS}{old}{comment}"))
        })
    }

    pub fn was_added(&self, keys: &[&str]) -> bool {
        self.toml.source(keys).is_some_and(|(_, comment)| comment.trim_end() == ADDED)
    }

    /// The value that `replace` found.
    pub fn earlier(&self, keys: &[&str]) -> Option<Value> {
        let line = TomlText::parse(&format!("key = {}", self.note(keys)?)).ok()?;
        line.get(&["key"])?.as_value().cloned()
    }

    /// Takes back `add` or `replace`. A value that neither has set becomes a comment.
    pub fn take_back(&mut self, keys: &[&str]) -> Result<()> {
        if let Some(old) = self.earlier(keys).and(self.note(keys)).map(str::to_owned) {
            return self.edit(|toml| toml.set_source(keys, &old));
        }
        let is_theirs = !self.was_added(keys);
        self.remove(keys, |_| is_theirs)
    }

    /// Removes an item, and the headers above it that were there only for its sake. The statements
    /// that `keep` picks become comments.
    pub fn remove(&mut self, keys: &[&str], keep: impl Fn(&Statement) -> bool) -> Result<()> {
        self.edit(|toml| toml.remove(keys, keep))?;
        for table in tables_above(keys).rev() {
            let mut beneath = self.toml.statements(table).into_iter();
            if let Some(header) = beneath.find(|statement| statement.keys == table)
                && self.was_added(table)
                && beneath.next().is_none_or(|next| next.is_header)
            {
                self.edit(|toml| toml.remove_statement(&header))?;
            }
        }
        Ok(())
    }

    fn note(&self, keys: &[&str]) -> Option<&str> {
        self.toml.source(keys)?.1.strip_prefix(WAS)
    }

    fn edit(&mut self, edit: impl FnOnce(&mut TomlText) -> Result<()>) -> Result<()> {
        edit(&mut self.toml).with_context(|| self.saved.left_alone())
    }
}

/// Marks each value of a new table as ours, for when no other table in the files shows that.
pub fn mark_values(item: &mut Item) {
    match item {
        Item::Value(value) => value.decor_mut().set_suffix(ADDED),
        Item::Table(table) => table.iter_mut().for_each(|(_, inner)| mark_values(inner)),
        _ => {}
    }
}
