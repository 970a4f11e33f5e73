//! What the targets in `.ci/fuzz/` check. It is here so that the tests compile it.

#![allow(clippy::indexing_slicing, clippy::unwrap_used)]

use crate::fence::Question;
use crate::gpu::Vendor;
use crate::makes;
use crate::request::requirement::{Facts, GpuFacts, Requirement};
use crate::request::{Container, DeviceList, Environment, Policy, Reading};
use crate::version::Version;

/// A list that is understood means the same once it has been printed. Further lines of the
/// input are other variables.
pub fn selectors(input: &[u8]) {
    let read = |text: &str| {
        let container = Container { env: Environment::new(text.lines()), ..Container::default() };
        makes::read(Vendor::Nvidia, &container, Reading::Plain, &Policy::default())
            .ok()
            .flatten()
            .map(|request| request.selection.devices)
    };
    let text = format!("NVIDIA_VISIBLE_DEVICES={}", String::from_utf8_lossy(input));
    match read(&text) {
        Some(DeviceList::All) => assert!(text.to_lowercase().contains("all")),
        Some(DeviceList::These(selectors)) if !selectors.is_empty() => {
            let printed = selectors.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let again = read(&format!("NVIDIA_VISIBLE_DEVICES={printed}"));
            assert_eq!(again, Some(DeviceList::These(selectors)));
        }
        _ => {}
    }
}

/// A question that is understood is the same once it has been asked again.
pub fn question(input: &[u8]) {
    let Ok(question) = Question::parse(input) else { return };
    let line = question.to_line().unwrap();
    if line.len() <= Question::MAX_SIZE {
        assert_eq!(Question::parse(line.as_bytes()).unwrap(), question);
    }
}

/// A requirement holds exactly if one of its alternatives does alone.
pub fn requirement(input: &[u8]) {
    let [cuda, driver, arch] =
        ["12.4", "550.54.14", "8.0"].map(|text| Version::parse(text).unwrap());
    let gpu = GpuFacts {
        arch: Some(&arch),
        target: None,
        brand: "Tesla",
        memory: Some(1 << 36),
        model: "A100",
        profile: "",
    };
    let facts = Facts { cuda: Some(&cuda), driver: &driver, gpu: Some(gpu) };
    let Ok(whole) = Requirement::parse("R", &String::from_utf8_lossy(input)) else { return };
    let alone = |text: &str| Requirement::parse("R", text).unwrap().holds(&facts);
    let any = whole.alternatives.iter().any(|alternative| alone(&alternative.text));
    assert_eq!(whole.holds(&facts), any || whole.alternatives.is_empty());
}
