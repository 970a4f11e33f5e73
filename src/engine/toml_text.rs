//! Edits to someone else's TOML that leave every other byte where it is.
//!
//! `toml_edit` finds the places. It does not write the file, because it would move the comments at
//! the end beneath a new table, reorder dotted keys and change line ends.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use rungpu_runtime::text::line_at;
use toml_edit::{Array, Document, InlineTable, Item, Key, Table, TableLike, Value};

pub struct TomlText(Document<String>);

/// A table's header, or a key with its value.
pub struct Statement {
    /// From the root of the document.
    pub keys: Vec<String>,
    pub is_header: bool,
    /// The header or the value.
    span: Range<usize>,
}

impl TomlText {
    pub fn parse(text: &str) -> Result<Self> {
        Document::parse(text.to_owned()).map(Self).map_err(|error| {
            let line = line_at(text, error.span().unwrap_or_default().start);
            anyhow!("line {line}: {}", error.message())
        })
    }

    pub fn text(&self) -> &str {
        self.0.raw()
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.0.as_item(), |item, key| item.get(key))
    }

    /// The statements at these keys and beneath them, in the order of the file.
    pub fn statements(&self, keys: &[&str]) -> Vec<Statement> {
        let mut found = Vec::new();
        let mut path = Vec::from_iter(keys.iter().map(|&key| key.to_owned()));
        if let Some(item) = self.get(keys).filter(|_| self.inline_above(keys).is_none()) {
            collect(item, &mut path, &mut found);
        }
        found.sort_by_key(|statement| statement.span.start);
        found
    }

    /// The value or header as it is written, and what follows it on its line.
    pub fn source(&self, keys: &[&str]) -> Option<(&str, &str)> {
        let Range { start, end } = self.statement(keys)?.span;
        Some((&self.text()[start..end], &self.text()[end..self.end_of_text(end)]))
    }

    /// Adds what is not there yet. `comment` follows the new value, or the first new header.
    pub fn insert(&mut self, keys: &[&str], item: &Item, comment: &str) -> Result<()> {
        let (key, parents) = keys.split_last().context("a key is needed")?;
        let mut above = tables_above(keys);
        if let Some(keys) = above.find(|keys| self.get(keys).is_some_and(|i| !i.is_table_like())) {
            bail!("{} is not a table", dotted(keys));
        }
        if self.inline_above(keys).is_some() {
            return self.edit_inline(keys, |table| drop(table.insert(*key, plain(item))));
        }
        if let Some(table) = item.as_table() {
            return self.append(&table_lines(keys, table, comment));
        }
        // A table that is made by dotted keys is continued under the header that it is under.
        let is_dotted =
            |keys| self.get(keys).and_then(Item::as_table).is_some_and(Table::is_dotted);
        let depth = tables_above(keys).rfind(|table| !is_dotted(*table)).map_or(0, <[_]>::len);
        let (section, rest) = keys.split_at(depth);
        let line = format!("{} = {}{comment}", dotted(rest), plain(item));
        let mut pairs = self.statements(section).into_iter();
        match (depth, pairs.next()) {
            // Straight after the header, no line that the user uncomments can come in between.
            (1.., Some(header)) if header.is_header && header.keys.len() == depth => {
                let first = pairs.next().filter(|next| !next.is_header);
                let indent = self.indent(&first.as_ref().unwrap_or(&header).span).to_owned();
                self.insert_after(header.span.end, &format!("{indent}{line}"))
            }
            (1.., _) => self.append(&[format!("[{}]{comment}", dotted(parents)), line]),
            (0, Some(first)) if !first.is_header => self.insert_after(first.span.end, &line),
            (0, _) => self.splice(0..0, &format!("{line}{}", self.line_end(0))),
        }
    }

    /// Sets a value, and keeps the comment after it.
    pub fn set(&mut self, keys: &[&str], value: Value, comment: &str) -> Result<()> {
        match self.get(keys).map(|item| item.as_value().and_then(Value::span)) {
            Some(Some(span)) => self.splice(span, value.to_string().trim()),
            Some(None) => bail!("{} is a table", dotted(keys)),
            None => self.insert(keys, &Item::Value(value), comment),
        }
    }

    /// Replaces a value and the rest of its line.
    pub fn set_source(&mut self, keys: &[&str], source: &str) -> Result<()> {
        let span = self.statement(keys).context("the key has no line of its own")?.span;
        self.splice(span.start..self.end_of_text(span.end), source)
    }

    /// Adds an item to an array, in the array's own layout.
    pub fn push(&mut self, keys: &[&str], item: &str, comment: &str) -> Result<()> {
        let array = self.get(keys).map(|array| array.as_array().context("it is not an array"));
        match array.transpose()?.and_then(|array| array.iter().last()?.span()) {
            Some(last) => self.splice(last.end..last.end, &format!(", {}", Value::from(item))),
            None => self.set(keys, Array::from_iter([item]).into(), comment),
        }
    }

    /// Removes a value or a table. Comments on lines of their own stay, and the statements that
    /// `keep` picks become comments.
    pub fn remove(&mut self, keys: &[&str], keep: impl Fn(&Statement) -> bool) -> Result<()> {
        if let (Some(_), Some(key)) = (self.get(keys).and(self.inline_above(keys)), keys.last()) {
            return self.edit_inline(keys, |table| drop(table.remove(key)));
        }
        // From the end, so that what is left is valid at each step and the places stay right.
        for statement in self.statements(keys).iter().rev() {
            if keep(statement) {
                let lines = self.lines(&statement.span);
                let commented = self.text()[lines.clone()].split_inclusive('\n');
                let commented: String = commented.map(|line| format!("# {line}")).collect();
                self.splice(lines, &commented)?;
            } else {
                self.remove_statement(statement)?;
            }
        }
        Ok(())
    }

    /// Takes a header's blank line with it, and leaves the end of the file as `append` found it.
    pub fn remove_statement(&mut self, statement: &Statement) -> Result<()> {
        let lines = self.lines(&statement.span);
        let mut before = &self.text()[..lines.start];
        if statement.is_header && without_line_end(before).ends_with('\n') {
            before = without_line_end(before);
        }
        if !self.text()[..lines.end].ends_with('\n') {
            before = without_line_end(before);
        }
        self.splice(before.len()..lines.end, "")
    }

    fn statement(&self, keys: &[&str]) -> Option<Statement> {
        self.statements(keys).into_iter().find(|statement| statement.keys == keys)
    }

    /// The depth and place of the outermost inline table that these keys are in.
    fn inline_above(&self, keys: &[&str]) -> Option<(usize, Range<usize>)> {
        tables_above(keys)
            .find_map(|table| Some((table.len(), self.get(table)?.as_inline_table()?.span()?)))
    }

    /// Gives `edit` the inline table that has, or is to have, the last of `keys`.
    fn edit_inline(&mut self, keys: &[&str], edit: impl FnOnce(&mut InlineTable)) -> Result<()> {
        let (depth, span) = self.inline_above(keys).context("it is not in an inline table")?;
        let mut outermost: Value = self.text()[span.clone()].parse()?;
        let mut table = outermost.as_inline_table_mut();
        for key in keys.iter().take(keys.len() - 1).skip(depth) {
            let inner = table.map(|table| table.get_or_insert(*key, InlineTable::new()));
            table = inner.and_then(Value::as_inline_table_mut);
        }
        edit(table.with_context(|| format!("{} is not in a table", dotted(keys)))?);
        self.splice(span, &outermost.to_string())
    }

    fn append(&mut self, lines: &[String]) -> Result<()> {
        let line_end = self.line_end(self.text().len());
        let block = lines.join(line_end);
        match self.text() {
            "" => self.splice(0..0, &format!("{block}{line_end}")),
            text => {
                let end = without_line_end(text).len();
                self.splice(end..end, &format!("{line_end}{line_end}{block}"))
            }
        }
    }

    fn insert_after(&mut self, offset: usize, line: &str) -> Result<()> {
        let end = self.end_of_text(offset);
        self.splice(end..end, &format!("{}{line}", self.line_end(end)))
    }

    /// Nothing is changed unless the result can be parsed.
    fn splice(&mut self, range: Range<usize>, new: &str) -> Result<()> {
        let mut text = self.text().to_owned();
        text.replace_range(range, new);
        *self = Self::parse(&text).context("the change would make it invalid")?;
        Ok(())
    }

    /// The whole lines that a span is on.
    fn lines(&self, span: &Range<usize>) -> Range<usize> {
        let text = self.text();
        let start = text[..span.start].rfind('\n').map_or(0, |at| at + 1);
        start..text[span.end..].find('\n').map_or(text.len(), |at| span.end + at + 1)
    }

    fn indent(&self, span: &Range<usize>) -> &str {
        let line = &self.text()[self.lines(span)];
        &line[..line.len() - line.trim_start().len()]
    }

    /// Where the line that has this offset ends, before its line end.
    fn end_of_text(&self, offset: usize) -> usize {
        let line = self.lines(&(offset..offset));
        line.start + without_line_end(&self.text()[line]).len()
    }

    fn line_end(&self, offset: usize) -> &'static str {
        super::saved::line_end_at(self.text(), offset)
    }
}

fn without_line_end(text: &str) -> &str {
    text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text)
}

fn collect(item: &Item, keys: &mut Vec<String>, found: &mut Vec<Statement>) {
    if let Some(span) = item.as_value().and_then(Value::span) {
        found.push(Statement { keys: keys.clone(), is_header: false, span });
    }
    for table in item.as_table().into_iter().chain(item.as_array_of_tables().into_iter().flatten())
    {
        let has_header = !keys.is_empty() && !table.is_implicit() && !table.is_dotted();
        if let Some(span) = table.span().filter(|_| has_header) {
            found.push(Statement { keys: keys.clone(), is_header: true, span });
        }
        for (key, inner) in table {
            keys.push(key.to_owned());
            collect(inner, keys, found);
            keys.pop();
        }
    }
}

fn table_lines(keys: &[&str], table: &Table, comment: &str) -> Vec<String> {
    let mut lines = vec![format!("[{}]{comment}", dotted(keys))];
    let (tables, values): (Vec<_>, Vec<_>) = table.iter().partition(|(_, item)| item.is_table());
    lines.extend(values.iter().map(|(key, item)| {
        let comment = item.as_value().and_then(|value| value.decor().suffix()?.as_str());
        format!("{} = {}{}", Key::new(*key), plain(item), comment.unwrap_or_default())
    }));
    for (key, inner) in tables.iter().filter_map(|(key, item)| Some((*key, item.as_table()?))) {
        lines.push(String::new());
        lines.extend(table_lines(&[keys, &[key]].concat(), inner, ""));
    }
    lines
}

/// The keys of each table that these keys are in, from the outermost one after the root.
pub fn tables_above<'a>(keys: &'a [&'a str]) -> impl DoubleEndedIterator<Item = &'a [&'a str]> {
    (1..keys.len()).filter_map(|depth| keys.get(..depth))
}

pub fn dotted(keys: &[&str]) -> String {
    Vec::from_iter(keys.iter().map(|&key| Key::new(key).to_string())).join(".")
}

/// An item as a value without comments or layout, which can stand in another file.
pub fn plain(item: &Item) -> Value {
    let inline = |table: &dyn TableLike| {
        Value::from_iter(table.iter().map(|(key, item)| (key.to_owned(), plain(item))))
    };
    match item {
        Item::None => InlineTable::new().into(),
        Item::Table(table) => inline(table),
        Item::ArrayOfTables(tables) => tables.iter().map(|table| inline(table)).collect(),
        Item::Value(Value::InlineTable(table)) => inline(table),
        Item::Value(Value::Array(array)) => array.iter().map(|v| plain(&v.into())).collect(),
        Item::Value(Value::String(text)) => text.value().into(),
        Item::Value(Value::Integer(number)) => (*number.value()).into(),
        Item::Value(Value::Float(number)) => (*number.value()).into(),
        Item::Value(Value::Boolean(truth)) => (*truth.value()).into(),
        Item::Value(Value::Datetime(time)) => (*time.value()).into(),
    }
}

/// Lays a copy of `over` on `base`, key by key.
pub fn merge(base: &mut Table, over: &dyn TableLike) {
    for (key, item) in over.iter() {
        match (item.as_table_like(), base.entry(key).or_insert(toml_edit::table())) {
            (Some(inner), Item::Table(place)) => merge(place, inner),
            (_, place) => *place = Item::Value(plain(item)),
        }
    }
}
