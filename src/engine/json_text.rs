//! Edits to someone else's JSON that leave every other byte where it is.
//!
//! `jsonc_parser` finds the places. Its own editor would spread a one-line object over many.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use jsonc_parser::ast::{Object, ObjectProp};
use jsonc_parser::common::Ranged;
use serde_json::Value;

use super::saved::line_end_at;

pub struct JsonText {
    text: String,
    value: Value,
}

impl JsonText {
    pub fn parse(text: &str) -> Result<Self> {
        let value: Value = serde_json::from_str(text).context("it is not valid JSON")?;
        ensure!(value.is_object(), "it is not a JSON object");
        Ok(Self { text: text.to_owned(), value })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Of a key that is there twice, this is the later value.
    pub fn get(&self, keys: &[&str]) -> Option<&Value> {
        keys.iter().try_fold(&self.value, |value, key| value.get(key))
    }

    /// Each value that these keys have, as it is written.
    pub fn sources(&self, keys: &[&str]) -> Result<Vec<&str>> {
        let root = self.root()?;
        let found = properties(&root, keys).into_iter();
        Ok(found.map(|(_, property)| &self.text[span(&property.value)]).collect())
    }

    /// Sets a value, with the objects above it.
    pub fn set(&mut self, keys: &[&str], value: &Value) -> Result<()> {
        let (key, parents) = keys.split_last().context("a key is needed")?;
        if self.get(keys).is_some() {
            return self.set_source(keys, &value.to_string());
        }
        if self.get(parents).is_none_or(Value::is_null) {
            self.set(parents, &serde_json::json!({}))?;
        }
        let root = self.root()?;
        let parent = match properties(&root, parents).pop() {
            Some((_, property)) => property.value.as_object(),
            None => Some(&root),
        };
        let parent = parent.with_context(|| format!("`{}` is not an object", parents.join(".")))?;
        let (range, new) = self.addition(&root, parent, key, value);
        self.splice(range, &new)
    }

    pub fn set_source(&mut self, keys: &[&str], source: &str) -> Result<()> {
        let root = self.root()?;
        let (_, property) = properties(&root, keys).pop().context("the key is missing")?;
        self.splice(span(&property.value), source)
    }

    /// Removes a key, as often as it is there.
    pub fn remove(&mut self, keys: &[&str]) -> Result<()> {
        let root = self.root()?;
        let Some((object, ours)) = properties(&root, keys).pop() else { return Ok(()) };
        let before = object.properties.iter().rfind(|other| other.start() < ours.start());
        let after = object.properties.iter().find(|other| other.start() > ours.start());
        let range = match (before, after) {
            (Some(before), _) => before.end()..ours.end(),
            (None, Some(after)) => ours.start()..after.start(),
            (None, None) => object.start() + 1..object.end() - 1,
        };
        self.splice(range, "")?;
        self.remove(keys)
    }

    /// The edit that adds a key to an object, laid out like the keys around it.
    fn addition(
        &self,
        root: &Object,
        parent: &Object,
        key: &str,
        value: &Value,
    ) -> (Range<usize>, String) {
        let key = Value::from(key);
        let step = root.properties.first().map_or(Some("  "), |first| self.own_line(first));
        let break_at = |indent: &str| format!("{}{indent}", line_end_at(&self.text, parent.end()));
        let on_lines = |indent: &str| {
            let pretty = format!("\n{key}: {value:#}");
            let lines = pretty.lines().skip(1).map(|line| {
                let (text, step) = (line.trim_start(), step.unwrap_or("  "));
                format!("{}{}{text}", break_at(indent), step.repeat((line.len() - text.len()) / 2))
            });
            lines.collect::<String>()
        };
        let inside = parent.start() + 1..parent.end() - 1;
        match (parent.properties.last(), step) {
            (Some(last), _) => {
                let new = self.own_line(last).map_or_else(|| format!(" {key}: {value}"), on_lines);
                (last.end()..last.end(), format!(",{new}"))
            }
            (None, Some(step)) => {
                let line = self.text[..parent.start()].rsplit('\n').next().unwrap_or_default();
                let indent = &line[..line.len() - line.trim_start().len()];
                (inside, on_lines(&format!("{indent}{step}")) + &break_at(indent))
            }
            (None, None) => (inside, format!("{key}: {value}")),
        }
    }

    /// The indentation of a key that starts its line.
    fn own_line(&self, property: &ObjectProp) -> Option<&str> {
        let (_, before) = self.text[..property.start()].rsplit_once('\n')?;
        before.trim().is_empty().then_some(before)
    }

    fn root(&self) -> Result<Object<'_>> {
        match jsonc_parser::parse_to_ast(&self.text, &Default::default(), &Default::default())?
            .value
        {
            Some(jsonc_parser::ast::Value::Object(root)) => Ok(root),
            _ => anyhow::bail!("it is not a JSON object"),
        }
    }

    /// Nothing is changed unless the result can be parsed.
    fn splice(&mut self, range: Range<usize>, new: &str) -> Result<()> {
        let mut text = self.text.clone();
        text.replace_range(range, new);
        *self = Self::parse(&text).context("the change would make it invalid")?;
        Ok(())
    }
}

/// Each object that has the last of `keys`, with that key and its value.
fn properties<'a, 'b>(
    object: &'a Object<'b>,
    keys: &[&str],
) -> Vec<(&'a Object<'b>, &'a ObjectProp<'b>)> {
    let Some((key, rest)) = keys.split_first() else { return Vec::new() };
    let all = object.properties.iter();
    all.filter(|property| property.name.as_str() == *key)
        .flat_map(|property| match property.value.as_object() {
            _ if rest.is_empty() => vec![(object, property)],
            Some(inner) => properties(inner, rest),
            None => Vec::new(),
        })
        .collect()
}

fn span(node: &impl Ranged) -> Range<usize> {
    node.start()..node.end()
}
