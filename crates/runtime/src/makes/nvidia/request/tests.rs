use anyhow::Result;
use proptest::prelude::*;

use crate::gpu::Vendor;
use crate::request::requirement::{Facts, GpuFacts, Requirement};
use crate::request::*;
use crate::version::Version;

fn read_with(env: &[&str], policy: &Policy) -> Result<Option<Request>> {
    let container =
        Container { env: Environment::new(env.iter().copied()), ..Container::default() };
    crate::makes::read(Vendor::Nvidia, &container, Reading::Plain, policy)
}

fn read(env: &[&str]) -> Result<Option<Request>> {
    read_with(env, &Policy::default())
}

fn devices(value: &str) -> Result<Option<DeviceList>> {
    Ok(read(&[&format!("NVIDIA_VISIBLE_DEVICES={value}")])?
        .map(|request| request.selection.devices))
}

fn capabilities(value: &str) -> Result<String> {
    let env = ["NVIDIA_VISIBLE_DEVICES=0", &format!("NVIDIA_DRIVER_CAPABILITIES={value}")];
    Ok(read(&env)?.unwrap().nvidia.capabilities.to_string())
}

fn holds(text: &str) -> bool {
    let [cuda, driver, arch] = ["12.2", "535.104.05", "8.0"].map(|v| Version::parse(v).unwrap());
    let facts = Facts {
        cuda: Some(&cuda),
        driver: &driver,
        gpu: Some(GpuFacts {
            arch: Some(&arch),
            target: None,
            brand: "Tesla",
            memory: Some(81_559 << 20),
            model: "NVIDIA A100-SXM4-80GB",
            profile: "",
        }),
    };
    Requirement::parse("R", text).unwrap().holds(&facts)
}

#[test]
fn void_empty_and_unset_ask_for_nothing() {
    for value in ["void", "", " , ", "0,VOID", "''", "bogus,void"] {
        assert_eq!(devices(value).unwrap(), None, "{value}");
    }
    assert!(read(&["NO_EQUALS_SIGN", "NVIDIA_DRIVER_CAPABILITIES=bogus"]).unwrap().is_none());
    assert!(
        read(&["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=void"]).unwrap().is_none()
    );
}

#[test]
fn a_range_is_each_of_its_indexes() {
    for (range, single) in
        [("0-3", "0,1,2,3"), (" 2 - 3 ,0", "2,3,0"), ("1-1", "1"), ("1:0-1", "1:0,1:1")]
    {
        assert_eq!(devices(range).unwrap(), devices(single).unwrap(), "{range}");
    }
    for (range, why) in [("3-0", "backwards"), ("0-99999", "more than"), ("0-", "not a GPU")] {
        assert!(devices(range).unwrap_err().to_string().contains(why), "{range}");
    }
}

#[test]
fn the_first_keyword_stands_for_the_list() {
    assert_eq!(devices("0,ALL,none").unwrap(), Some(DeviceList::All));
    assert_eq!(devices("none,all").unwrap(), Some(DeviceList::These(Vec::new())));
}

#[test]
fn a_value_that_is_not_understood_is_named() {
    for value in ["-1", "+1", "0 1", "0;1", "gpu0", "GPU-", "GPU-xyz", "1.5", "all,oops", "\"0"] {
        let error = devices(value).unwrap_err().to_string();
        let item = format!("{:?}", value.rsplit(',').next().unwrap());
        assert!(error.starts_with(&format!("NVIDIA_VISIBLE_DEVICES names {item}")), "{error}");
    }
}

#[test]
fn capabilities_default_and_combine() {
    assert_eq!(capabilities("").unwrap(), "compute,utility");
    assert_eq!(capabilities(" Video,,video ").unwrap(), "video");
    assert_eq!(capabilities("compute,utility,all").unwrap(), capabilities("all").unwrap());
    assert!(capabilities("compute,cuda").unwrap_err().to_string().contains("\"cuda\""));
}

#[test]
fn a_legacy_image_gets_everything_unless_it_is_told_otherwise() {
    let request = read(&["CUDA_VERSION=9.0.176"]).unwrap().unwrap();
    assert_eq!(
        (request.selection.devices, request.nvidia.capabilities),
        (DeviceList::All, Capabilities::all())
    );
    assert_eq!(request.nvidia.requirements[0].alternatives[0].text, "cuda>=9.0");
    assert!(read(&["CUDA_VERSION=9.0", "NVIDIA_VISIBLE_DEVICES="]).unwrap().is_none());
    assert!(read(&["CUDA_VERSION=12.4", "NVIDIA_REQUIRE_CUDA=cuda>=12.4"]).unwrap().is_none());
}

#[test]
fn policy_narrows_all_and_refuses_what_is_named() {
    let policy = Policy { allow_capabilities: Capabilities::UTILITY, ..Policy::default() };
    let asking = |value| read_with(&["NVIDIA_VISIBLE_DEVICES=0", value], &policy);
    for value in ["NVIDIA_DRIVER_CAPABILITIES=all", "NVIDIA_DRIVER_CAPABILITIES="] {
        assert_eq!(asking(value).unwrap().unwrap().nvidia.capabilities, Capabilities::UTILITY);
    }
    let error = asking("NVIDIA_DRIVER_CAPABILITIES=utility,video").unwrap_err().to_string();
    assert!(error.contains("names video, but this host allows only utility"), "{error}");
}

#[test]
fn a_blank_means_or_and_a_comma_means_and() {
    for text in [
        "",
        "cuda>=12.2",
        "CUDA >= 12",
        "cuda>=12.8 brand=TESLA,driver>=535,driver<536",
        "x=y arch=8",
    ] {
        assert!(holds(text), "{text}");
    }
    for text in
        ["cuda>=12.10", "driver=535", "cuda>=12,arch>8.0", "brand!=tesla", "brand>a", "cuda"]
    {
        assert!(!holds(text), "{text}");
    }
}

#[test]
fn a_count_can_match_memory_model_and_profile() {
    for text in [
        "memory>=80GiB",
        "memory=80gb",
        "memory<81560M",
        "model=a100",
        "model=A100_80GB",
        "profile!=1g.10gb",
    ] {
        assert!(holds(text), "{text}");
    }
    for text in ["memory>80G", "memory>=40", "model=A10", "model!=A100", "profile=1g.10gb"] {
        assert!(!holds(text), "{text}");
    }
    assert_eq!(
        Requirement::for_count("M", "memory>=40GiB , arch>=8").unwrap().alternatives.len(),
        1
    );
}

#[test]
fn a_claim_is_read_as_typed_or_refused_by_name() {
    let claim = read(&["RUNGPU_COUNT= '2' ", "RUNGPU_HOLD=Shared", "RUNGPU_WAIT=10M\r"])
        .unwrap()
        .unwrap()
        .selection;
    assert_eq!((claim.count, claim.hold), (Some(2), Some(Hold::Shared)));
    assert_eq!(claim.wait.unwrap().0.as_secs(), 600);
    assert!(read(&["RUNGPU_COUNT=1", "NVIDIA_VISIBLE_DEVICES="]).unwrap().is_none());
    assert!(read(&["RUNGPU_COUNT=", "RUNGPU_HOLD=bogus"]).unwrap().is_none());
    for bad in [
        "COUNT=0",
        "COUNT=-1",
        "COUNT=all",
        "COUNT=1.5",
        "HOLD=mine",
        "WAIT=soon",
        "LEASE=../x",
        "MATCH=big",
    ] {
        let error = read(&["RUNGPU_COUNT=1", &format!("RUNGPU_{bad}")]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("RUNGPU_{} ", bad.split('=').next().unwrap())),
            "{error}"
        );
    }
}

fn selector() -> impl Strategy<Value = String> {
    prop_oneof![
        "0|[1-9][0-9]?",
        "(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4})?",
        "0000:[0-9a-f]{2}:00\\.0",
        "[0-7]:[0-6]",
        "MIG-GPU-[0-9a-f]{8}/[1-9]/0",
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn typing_makes_no_difference(
        items in prop::collection::btree_set(selector(), 1..5),
        separator in "[ \t]*,[ ,]*",
        (quote, tail) in ("[\"']?", "[ ,]*"),
        upper: bool,
    ) {
        let items: Vec<String> = items.into_iter().collect();
        let typed = format!("{}{separator}{}{tail}", items.join(&separator), items[0]);
        let typed = if upper { typed.to_uppercase() } else { typed.to_lowercase() };
        let list = devices(&format!(" {quote}{typed}{quote}\r")).unwrap();
        let Some(DeviceList::These(read)) = list else { panic!("not a list") };
        prop_assert_eq!(read.iter().map(Selector::to_string).collect::<Vec<_>>(), items);
    }

    #[test]
    fn only_the_word_itself_means_all(value in "(al|l|none|GPU-|MIG-|[0-9:./, \"]|\\PC){0,8}") {
        let is_all = matches!(devices(&value), Ok(Some(DeviceList::All)));
        prop_assert!(!is_all || value.to_lowercase().contains("all"));
    }

    #[test]
    fn a_requirement_holds_if_all_terms_of_one_alternative_do(
        alternatives in prop::collection::vec(prop::collection::vec(10..15u32, 1..4), 1..4),
    ) {
        let term = |major| format!("cuda>={major}");
        let text = alternatives.iter().map(|all| Vec::from_iter(all.iter().map(term)).join(","));
        let expected = alternatives.iter().any(|terms| terms.iter().all(|&major| major <= 12));
        prop_assert_eq!(holds(&text.collect::<Vec<_>>().join("  ")), expected);
    }

    #[test]
    fn a_requirement_without_a_known_key_never_holds(text in "[xy][xy<>=!,. 0-9é]{0,20}") {
        prop_assert!(!holds(&text));
    }

    #[test]
    fn a_share_is_read_in_any_spelling(
        size in 1..100_000u64,
        unit in " ?[mM]([iI]?[bB]|i)?",
        other in "\\PC{0,12}",
    ) {
        prop_assert_eq!(parse_share(&format!("{size}{unit}")).unwrap().bytes(), size << 20);
        prop_assert!(parse_share(&other).ok().is_none_or(|size| size.bytes() >= 1 << 20));
    }
}
