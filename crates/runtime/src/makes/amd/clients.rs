//! The processes that compute through Vulkan. KFD does not know them, but the kernel describes each
//! open render node in its process's `fdinfo`. Only root can see those of other users.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use rungpu_linux::{file, processes};

use crate::gpu::{BusId, Computing, Vendor};
use crate::text;

const MAX_SIZE: usize = 64 << 10;

/// `/proc` is searched once, when a card is first asked about.
#[derive(Default)]
pub struct Clients(OnceCell<Vec<(u32, Client)>>);

/// One `open` of a render node.
#[derive(Debug, PartialEq)]
struct Client {
    card: BusId,
    id: u64,
    /// In bytes.
    memory: u64,
    computes: bool,
    draws: bool,
}

impl Clients {
    pub fn computing_on(&self, card: BusId) -> Vec<Computing> {
        let on_card = || self.0.get_or_init(search).iter().filter(|(_, it)| it.card == card);
        let pids =
            BTreeSet::from_iter(on_card().filter(|(_, it)| it.computes).map(|(pid, _)| *pid));
        let describe = |pid| {
            let own = || on_card().filter(|(its, _)| *its == pid).map(|(_, client)| client);
            Computing {
                pid,
                memory: Some(own().map(|client| client.memory).fold(0, u64::saturating_add)),
                draws: own().any(|client| client.draws),
                has_worked: None,
            }
        };
        pids.into_iter().map(describe).collect()
    }
}

fn search() -> Vec<(u32, Client)> {
    let mut found = Vec::new();
    // A child has its parent's descriptors, and their memory must count only once.
    let mut seen = BTreeSet::new();
    let mut pids = Vec::from_iter(processes::pids());
    pids.sort_unstable();
    for pid in pids {
        for fd in file::names(format!("/proc/{pid}/fd")) {
            if let Ok(path) = std::fs::read_link(format!("/proc/{pid}/fd/{fd}"))
                && Vendor::Amd.minor_of(&path).is_some()
                && let Ok(info) = file::read(format!("/proc/{pid}/fdinfo/{fd}"), MAX_SIZE)
                && let Some(client) = parse(&String::from_utf8_lossy(&info))
                && seen.insert((client.card, client.id))
            {
                found.push((pid, client));
            }
        }
    }
    found
}

fn parse(fdinfo: &str) -> Option<Client> {
    let field = |key| text::field(fdinfo, key);
    // An engine's line has the nanoseconds for which this client has used it.
    let has_used = |engine| field(engine).and_then(amount).is_some_and(|time| time > 0);
    Some(Client {
        card: BusId::parse(field("drm-pdev")?)?,
        id: text::number(field("drm-client-id")?)?,
        // Newer kernels have the first name.
        memory: field("drm-resident-vram")
            .or(field("drm-memory-vram"))
            .and_then(amount)
            .unwrap_or(0),
        computes: has_used("drm-engine-compute"),
        draws: has_used("drm-engine-gfx"),
    })
}

/// A number with one of the units that the kernel uses here, as bytes or nanoseconds.
fn amount(value: &str) -> Option<u64> {
    let (number, unit) = value.split_once(' ').unwrap_or((value, ""));
    let factor = match unit {
        "" | "ns" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        _ => return None,
    };
    text::number::<u64>(number)?.checked_mul(factor)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const COMMON: &str =
        "pos:\t0\ndrm-driver:\tamdgpu\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\n";

    #[test]
    fn a_client_computes_if_it_has_used_that_engine() {
        let of = |lines: &str| {
            let client = parse(&format!("{COMMON}{lines}")).unwrap();
            (client.memory >> 20, client.computes, client.draws)
        };
        assert_eq!(of("drm-memory-vram:\t4096 KiB\ndrm-engine-compute:\t9 ns\n"), (4, true, false));
        assert_eq!(of("drm-resident-vram:\t8 MiB\ndrm-engine-gfx:\t9 ns\n"), (8, false, true));
        assert_eq!(of("drm-engine-compute:\t0 ns\n"), (0, false, false));
        assert_eq!(parse("pos:\t0\n"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_memory_is_read_or_counts_as_none(number: u64, unit in "(| KiB| MiB| x)") {
            let client = parse(&format!("{COMMON}drm-memory-vram:\t{number}{unit}\n")).unwrap();
            prop_assert!(client.memory == 0 || client.memory.is_multiple_of(number));
        }
    }
}
