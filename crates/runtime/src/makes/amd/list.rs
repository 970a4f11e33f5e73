//! The ways of naming GPUs that `AMD_VISIBLE_DEVICES` has beside the usual ones.

use anyhow::Result;

use super::discovery::uuid_of;
use crate::request::DeviceList;

/// Up to this many digits, a number without `0x` is an index.
const MAX_INDEX_DIGITS: usize = 8;

/// Also takes KFD's `unique_id` in hexadecimal.
pub fn parse(origin: &str, items: &[&str]) -> Result<DeviceList> {
    let usual = Vec::from_iter(items.iter().map(|&it| unique_id(it).map_or(it.into(), uuid_of)));
    DeviceList::parse(origin, &Vec::from_iter(usual.iter().map(String::as_str)))
}

fn unique_id(item: &str) -> Option<u64> {
    let digits = match item.strip_prefix("0x").or_else(|| item.strip_prefix("0X")) {
        Some(digits) => digits,
        None if item.len() > MAX_INDEX_DIGITS => item,
        None => return None,
    };
    if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::text;

    fn read(text: &str) -> String {
        match parse("the list", &text::items(text)) {
            Ok(list) => list.to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn takes_what_amds_runtime_takes_and_the_usual_names() {
        for (text, meaning) in [
            ("ALL", "all"),
            ("None", "none"),
            ("0-3,5", "0,1,2,3,5"),
            (" 2 - 3 , 2 ", "2,3"),
            ("0xEF2C1799A1F3E2ED", "GPU-ef2c1799a1f3e2ed"),
            ("ef2c1799a1f3e2ed", "GPU-ef2c1799a1f3e2ed"),
            ("0X1f", "GPU-000000000000001f"),
            ("123456789", "GPU-0000000123456789"),
            ("GPU-ef2c1799a1f3e2ed-3", "GPU-ef2c1799a1f3e2ed-3"),
            ("63:00.0", "0000:63:00.0"),
        ] {
            assert_eq!(read(text), meaning);
        }
    }

    #[test]
    fn refuses_what_amds_runtime_would_drop() {
        for (text, why) in [
            ("3-1", "which is backwards"),
            ("0-4294967295", "more than 1024 items"),
            ("0,gpu1", "\"gpu1\", which is not a GPU"),
            ("0x", "which is not a GPU"),
            ("0x+1", "which is not a GPU"),
            ("0x1ef2c1799a1f3e2ed", "which is not a GPU"),
            ("1-", "which is not a GPU"),
        ] {
            assert!(read(text).contains(why), "{text}: {}", read(text));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_list_means_the_same_once_it_has_been_printed(
            text in "((0x)?[0-9a-f]{1,17}|[0-9]{1,2}-[0-9]{1,2}|[-0-9a-z:.]{1,9})(,[0-9]{1,9}){0,3}"
        ) {
            if let Ok(list) = parse("the list", &text::items(&text)) {
                let printed = list.to_string();
                prop_assert_eq!(parse("the list", &text::items(&printed)).unwrap(), list);
            }
        }

        #[test]
        fn every_spelling_of_an_id_is_one_gpu(id in 1u64 << 32..) {
            let spellings = format!("{id:#x},{id:X},{id:016x},GPU-{id:016X}");
            prop_assert_eq!(read(&spellings), uuid_of(id));
        }
    }
}
