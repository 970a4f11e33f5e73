//! Writing JSON to stdout, and text to stdout or a file.

pub use rungpu_runtime::programs::output::{print, print_with};

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use rungpu_linux::file;
use rungpu_runtime::text;
use serde::Serialize;
use serde_json::Value;

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_with(|out| {
        serde_json::to_writer_pretty(SafeJson(out), value).map_err(io::Error::from)?;
        Ok(writeln!(out)?)
    })
}

/// Passes JSON through [`text::safe_json`]. `serde_json` writes whole characters at a time.
struct SafeJson<'a>(&'a mut dyn Write);

impl Write for SafeJson<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(text::safe_json(&String::from_utf8_lossy(bytes)).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// For a command with an `--output` flag.
pub fn save_or_print(output: Option<&Path>, text: &str) -> Result<()> {
    let Some(path) = output else { return print(text) };
    file::save(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes an object with one list, item by item, as [`print_json`] would write it whole.
pub struct JsonList<'a> {
    out: &'a mut dyn Write,
    is_empty: bool,
}

impl<'a> JsonList<'a> {
    pub fn begin(out: &'a mut dyn Write, key: &str) -> Result<Self> {
        write!(out, "{{\n  \"{key}\": [")?;
        Ok(Self { out, is_empty: true })
    }

    pub fn push(&mut self, item: &Value) -> Result<()> {
        let comma = if self.is_empty { "" } else { "," };
        let indented = format!("\n{item:#}").replace('\n', "\n    ");
        self.is_empty = false;
        Ok(write!(self.out, "{comma}{}", text::safe_json(&indented))?)
    }

    pub fn end(self) -> Result<()> {
        let indent = if self.is_empty { "" } else { "\n  " };
        Ok(writeln!(self.out, "{indent}]\n}}")?)
    }
}
