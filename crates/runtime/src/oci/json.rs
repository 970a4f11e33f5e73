//! Someone else's JSON, read as runc reads it, and edited without touching the rest of its text.
//!
//! Go's reader accepts what a strict one refuses: a key in any case, a key that stands twice, half
//! of a surrogate pair, and anything after the last brace. A container that runc would start must
//! not fail here, and what runc sees in a bundle is what we must see.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::de::{self, Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::text;

/// This bounds our memory: every value but the first in an array or object follows a comma.
const MAX_COMMAS: usize = 500_000;

/// One value of a document. What is inside it is parsed when it is first asked for.
pub struct Json<'a> {
    /// A slice of the document.
    pub text: &'a str,
    /// The key under which an object has it, with its quotes.
    key: Option<&'a str>,
    children: OnceCell<Vec<Json<'a>>>,
}

impl<'a> Json<'a> {
    /// The object with which `document` begins. An error is the rest of a sentence about the file.
    pub fn parse(document: &'a str) -> Result<Self> {
        let commas = memchr::memchr_iter(b',', document.as_bytes()).count();
        ensure!(commas <= MAX_COMMAS, "has more than the limit of {MAX_COMMAS} values");
        ensure!(document.trim_start().starts_with('{'), "is not a JSON object");
        let children = serde_json::Deserializer::from_str(document).deserialize_any(Children);
        let children = children.context("is not valid JSON")?;
        Ok(Self { text: document.trim_start(), key: None, children: children.into() })
    }

    /// An array's items, or the values of an object.
    pub fn children(&self) -> &[Self] {
        let parse = || serde_json::Deserializer::from_str(self.text).deserialize_any(Children);
        self.children.get_or_init(|| parse().unwrap_or_default())
    }

    /// The values at a path such as `/process/env`. There are several if a key stands twice: Go
    /// then merges objects, takes the last of anything else, and forgets what came before a `null`.
    pub fn all(&self, path: &str) -> Vec<&Self> {
        path.split('/').filter(|key| !key.is_empty()).fold(vec![self], |parents, key| {
            let has_key = |child: &&Self| child.key().eq_ignore_ascii_case(key);
            let found = parents.into_iter().flat_map(Self::children).filter(has_key);
            let found = Vec::from_iter(found);
            found.rsplit(|value| value.text == "null").next().unwrap_or_default().to_vec()
        })
    }

    pub fn get(&self, path: &str) -> Option<&Self> {
        self.all(path).pop()
    }

    pub fn items(&self, path: &str) -> &[Self] {
        self.get(path).filter(|array| array.text.starts_with('[')).map_or(&[], Self::children)
    }

    pub fn string(&self, path: &str) -> Option<String> {
        unquote(self.get(path)?.text).map(Cow::into_owned)
    }

    pub fn strings(&self, path: &str) -> impl Iterator<Item = String> {
        self.items(path).iter().filter_map(|item| unquote(item.text).map(Cow::into_owned))
    }

    pub fn number(&self, path: &str) -> Option<u32> {
        text::number(self.get(path)?.text)
    }

    pub fn is_true(&self, path: &str) -> bool {
        self.get(path).is_some_and(|value| value.text == "true")
    }

    pub fn key(&self) -> Cow<'a, str> {
        self.key.and_then(unquote).unwrap_or_default()
    }

    /// Those of `path` and its parents that do not exist, parents first.
    pub fn missing<'p>(&self, path: &'p str) -> Vec<&'p str> {
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        ends.filter_map(|end| path.get(..end)).filter(|path| self.get(path).is_none()).collect()
    }

    /// The text that puts `item` into the array at `path`, and where in `document` that goes.
    fn insertion(
        &self,
        document: &str,
        path: &str,
        index: usize,
        item: &str,
    ) -> Result<(usize, String)> {
        let (mut here, mut item) = (path, item.to_owned());
        let parent = loop {
            if let Some(found) = self.get(here) {
                break found;
            }
            let (above, key) = here.rsplit_once('/').unwrap_or_default();
            item = if here == path {
                format!("\"{key}\":[{item}]")
            } else {
                format!("\"{key}\":{{{item}}}")
            };
            here = above;
        };
        let (bracket, kind) = if here == path { ('[', "an array") } else { ('{', "an object") };
        ensure!(parent.text.starts_with(bracket), "{here} is not {kind}");
        let next = parent.children().get(index).filter(|_| here == path);
        Ok(match (next, parent.children().last()) {
            (Some(next), _) => (next.span(document).start, item + ","),
            (None, Some(last)) => (last.span(document).end, format!(",{item}")),
            (None, None) => (parent.span(document).end - parent.text.len() + 1, item),
        })
    }

    /// Where it stands in `document`, with its key.
    fn span(&self, document: &str) -> Range<usize> {
        let offset = |part: &str| part.as_ptr().addr() - document.as_ptr().addr();
        offset(self.key.unwrap_or(self.text))..offset(self.text) + self.text.len()
    }
}

/// Puts `item` into the array at `path`, at `index` or else at the end. The array and its parents
/// are made if they are missing.
pub fn insert(document: &mut String, path: &str, index: usize, item: &str) -> Result<()> {
    let (at, text) = Json::parse(document)?.insertion(document, path, index, item)?;
    document.insert_str(at, &text);
    Ok(())
}

/// Puts each item at the end of the array at its path. Parsing is most of what an edit costs, so
/// that is done again only for items that go to the same place as an earlier one.
pub fn append(document: &mut String, mut items: Vec<(&str, String)>) -> Result<()> {
    while !items.is_empty() {
        let (root, mut edits) = (Json::parse(document)?, BTreeMap::new());
        for (path, item) in std::mem::take(&mut items) {
            let (at, text) = root.insertion(document, path, usize::MAX, &item)?;
            match edits.entry(at) {
                Entry::Vacant(place) => drop(place.insert(text)),
                Entry::Occupied(_) => items.push((path, item)),
            }
        }
        edits.iter().rev().for_each(|(at, text)| document.insert_str(*at, text));
    }
    Ok(())
}

/// Takes out the last child of the array or object at `path` that is `chosen`, and returns its
/// index and text.
pub fn remove(
    document: &mut String,
    path: &str,
    chosen: impl Fn(&Json) -> bool,
) -> Option<(usize, String)> {
    let root = Json::parse(document).ok()?;
    let siblings = root.get(path)?.children();
    let (index, child) = siblings.iter().enumerate().rfind(|(_, child)| chosen(child))?;
    let (mut span, text) = (child.span(document), child.text.to_owned());
    // One comma goes with it.
    match (index.checked_sub(1).and_then(|before| siblings.get(before)), siblings.get(index + 1)) {
        (_, Some(after)) => span.end = after.span(document).start,
        (Some(before), None) => span.start = before.span(document).end,
        (None, None) => {}
    }
    document.replace_range(span, "");
    Some((index, text))
}

fn unquote(text: &str) -> Option<Cow<'_, str>> {
    let inside = text.strip_prefix('"')?.strip_suffix('"')?;
    if !inside.contains('\\') {
        return Some(inside.into());
    }
    // As bytes, half of a surrogate pair is no error.
    let bytes: serde_bytes::ByteBuf = serde_json::from_str(text).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned().into())
}

struct Children;

impl<'a> de::Visitor<'a> for Children {
    type Value = Vec<Json<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: de::SeqAccess<'a>>(self, items: A) -> Result<Self::Value, A::Error> {
        let items = Vec::<&RawValue>::deserialize(de::value::SeqAccessDeserializer::new(items))?;
        Ok(items.into_iter().map(|item| child(None, item)).collect())
    }

    fn visit_map<A: de::MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut children = Vec::new();
        while let Some((key, value)) = members.next_entry()? {
            children.push(child(Some(key), value));
        }
        Ok(children)
    }
}

fn child<'a>(key: Option<&'a RawValue>, value: &'a RawValue) -> Json<'a> {
    Json { text: value.get(), key: key.map(RawValue::get), children: OnceCell::new() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_document_is_read_as_go_reads_it() {
        for (document, expected) in [
            (r#"{"process":{"env":["A"]}} trailing"#, "A"),
            (r#"{"Process":{"ENV":["A"]}}"#, "A"),
            (r#"{"process":{"\u0065nv":["A"]}}"#, "A"),
            (r#"{"process":{"env":["A"],"Env":["B"]}}"#, "B"),
            (r#"{"process":{"env":["A"]},"process":{"cwd":"/"}}"#, "A"),
            (r#"{"process":{"env":["A"]},"process":null}"#, ""),
            (r#"{"\ud83d":1e999,"process":{"env":["A\ud83d"]}}"#, "A"),
        ] {
            let env = String::from_iter(Json::parse(document).unwrap().strings("/process/env"));
            assert_eq!(env.trim_end_matches('\u{fffd}'), expected, "{document}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn removing_what_was_inserted_gives_back_the_text(
            items in prop::collection::vec("[ \n]{0,2}(1|\"x,]\"|\\{ \\}|\\[2, 3\\])[ \n]{0,2}", 0..4),
            index in 0..5usize,
        ) {
            let original = format!(" {{\"a\" : {{\"b\": [{}]}} }}\n", items.join(","));
            let mut document = original.clone();
            prop_assert!(Json::parse(&document).unwrap().missing("/a/b").is_empty());
            insert(&mut document, "/a/b", index, "7").unwrap();
            let tree: serde_json::Value = serde_json::from_str(&document).unwrap();
            let index = index.min(items.len());
            prop_assert_eq!(tree.pointer(&format!("/a/b/{index}")).unwrap(), 7);
            let removed = remove(&mut document, "/a/b", |item| item.text == "7");
            prop_assert_eq!(removed, Some((index, "7".into())));
            prop_assert_eq!(document, original);
        }

        #[test]
        fn appending_at_once_gives_what_appending_one_by_one_does(
            original in r#"\{("a": ?\{("b":\[1?\])?\})?\}"#,
            paths in prop::collection::vec("/a/b|/a/c|/d/e|/f", 0..6),
        ) {
            let numbers = (0..).map(|number: u32| number.to_string());
            let items = Vec::from_iter(paths.iter().map(String::as_str).zip(numbers));
            let (mut at_once, mut one_by_one) = (original.clone(), original);
            for (path, item) in &items {
                insert(&mut one_by_one, path, usize::MAX, item).unwrap();
            }
            append(&mut at_once, items).unwrap();
            prop_assert_eq!(at_once, one_by_one);
        }

        #[test]
        fn any_text_is_refused_or_can_be_edited(text in "\\{[\\[\\]{}\":,a1 ]{0,16}\\}") {
            let mut document = text;
            if insert(&mut document, "/a/a", 0, "7").is_ok() {
                prop_assert_eq!(Json::parse(&document).unwrap().items("/a/a")[0].text, "7");
            }
        }
    }
}
