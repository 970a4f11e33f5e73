//! Properties of the format. `tests/e2e/loader.rs` checks it against the real loaders.

use proptest::prelude::*;

use super::*;

fn entry() -> impl Strategy<Value = Entry<'static>> {
    let hwcap = prop_oneof![4 => Just(0), 1 => Just(1 << 62), 1 => Just(2)];
    let flags = prop::sample::select(vec![0x303, 0x003]);
    ("lib[ab-][0-9]{0,2}\\.so(\\.[129]{1,2})?", "/[a-c]/", any::<bool>(), flags, hwcap).prop_map(
        |(name, dir, same, flags, hwcap)| Entry {
            hwcap,
            ..Entry::new(name.clone(), dir + if same { &name } else { "x" }, flags)
        },
    )
}

fn cache() -> impl Strategy<Value = Cache<'static>> {
    let layout = prop::sample::select(vec![Layout::Old, Layout::Combined, Layout::New]);
    let extension = |tag, content| Extension { tag, flags: 7, content };
    let extensions = vec![
        extension(0, Content::Opaque(b"ldconfig 2.36")),
        extension(1, Content::Hwcaps(vec![b"x86-64-v2", b"x86-64-v3"])),
        extension(9, Content::Opaque(b"later")),
    ];
    let extensions = prop::sample::subsequence(extensions, 0..=3);
    (layout, prop::collection::vec(entry(), 0..40), extensions).prop_map(
        |(layout, mut entries, mut extensions)| {
            if layout == Layout::Old {
                entries.retain(|entry| entry.hwcap == 0);
                extensions.clear();
            }
            entries.sort_by(Entry::table_order);
            Cache { layout, entries, extensions }
        },
    )
}

#[test]
fn names_compare_as_the_loader_compares_them() {
    let ascending = ["lib", "liba.so", "liba.so.2", "liba.so.10", "libz", "lib1"];
    assert!(ascending.is_sorted_by(|a, b| compare_names(a.as_bytes(), b.as_bytes()).is_lt()));
    assert!(compare_names(b"liba.so.05", b"liba.so.5").is_eq());
}

#[test]
fn the_cache_of_this_machine_is_in_our_order() {
    let file = std::fs::read("/etc/ld.so.cache").unwrap();
    let cache = Cache::parse(&file).unwrap();
    assert!(cache.entries.iter().any(|e| *e.name == *b"libc.so.6"));
    assert!(cache.entries.is_sorted_by(|a, b| a.table_order(b).is_le()));
}

#[test]
fn entries_that_share_one_long_string_are_refused() {
    let mut cache = Cache::default();
    cache.entries.push(Entry::new("a", vec![b'a'; 1 << 20], 3));
    cache.entries.resize(100, Entry::new("a", "a", 3));
    let mut file = cache.to_bytes();
    assert!(Cache::parse(&file).is_some());
    for index in 1..100 {
        file.copy_within(NEW_HEADER..NEW_HEADER + NEW_ENTRY, NEW_HEADER + index * NEW_ENTRY);
    }
    assert_eq!(Cache::parse(&file), None);
}

#[test]
fn a_path_cannot_make_an_old_cache_look_combined() {
    for (count, before) in [(2, ""), (1, "four")] {
        let entry = Entry::new("a", [before.as_bytes(), NEW_MAGIC].concat(), 3);
        let cache = Cache { layout: Layout::Old, entries: vec![entry; count], ..Cache::default() };
        assert_eq!(Cache::parse(&cache.to_bytes()), Some(cache));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn what_is_written_is_read_back(cache in cache()) {
        let file = cache.to_bytes();
        prop_assert_eq!(Cache::parse(&file), Some(cache));
    }

    #[test]
    fn inserting_keeps_the_order_and_every_old_entry(
        old in cache(),
        names in prop::collection::vec(entry(), 0..8),
        yields: bool,
    ) {
        let new = names.iter().map(|e| Entry::new(e.name.clone(), "/new", e.flags)).collect();
        let mut cache = old.clone();
        cache.insert(new, |_, _| yields);
        let is_new = |entry: &Entry| *entry.path == *b"/new";
        let in_order = |a: &Entry, b: &Entry| {
            a.table_order(b).then((is_new(a) == yields).cmp(&(is_new(b) == yields))).is_le()
        };
        prop_assert!(cache.entries.is_sorted_by(in_order));
        prop_assert_eq!(cache.entries.len(), old.entries.len() + names.len());
        cache.retain(|entry| !is_new(entry));
        prop_assert_eq!(cache, old);
    }

    #[test]
    fn removing_takes_all_of_a_name_and_abi_and_no_other(
        mut cache in cache(),
        other in entry(),
        which: prop::sample::Index,
    ) {
        let gone = which.get(&[cache.entries(), &[other]].concat()).clone();
        let mut expected = cache.clone();
        expected.retain(|e| e.flags != gone.flags || compare_names(&e.name, &gone.name).is_ne());
        cache.remove_like(&gone);
        prop_assert_eq!(cache, expected);
    }

    #[test]
    fn a_damaged_file_is_refused_or_survives_rewriting(
        cache in cache(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        cut in 0..3usize,
    ) {
        let mut file = cache.to_bytes();
        for (at, byte) in damage {
            *at.get_mut(&mut file) = byte;
        }
        file.truncate(file.len() - cut);
        if let Some(read) = Cache::parse(&file) {
            let again = read.to_bytes();
            prop_assert_eq!(Cache::parse(&again), Some(read));
        }
    }
}
