//! Finding a container's list of GPUs among its variables.

use super::container::Container;
use super::devices::DeviceList;
use super::policy::Policy;
use super::variables::{self, COUNT};
use crate::gpu::Vendor;

pub struct List<'a> {
    /// Where it was found, for messages.
    pub origin: &'static str,
    pub items: Vec<&'a str>,
}

impl<'a> List<'a> {
    /// From the first that the container has: the variables that the policy names, Swarm's, the
    /// vendor's own, or a count, which chooses among all.
    pub fn in_variables(vendor: Vendor, container: &'a Container, policy: &Policy) -> Option<Self> {
        let env = &container.env;
        let others = Vec::from_iter(policy.device_variables.iter().filter_map(|it| env.list(it)));
        if !others.is_empty() {
            return Some(Self { origin: "a variable of device-variables", items: others.concat() });
        }
        let own = env.list(vendor.names().variable);
        // Swarm has chosen among all. Any other list is its user's, and an image could have Swarm's.
        let leaves_the_choice = own.iter().flatten().all(|item| item.eq_ignore_ascii_case("all"));
        if leaves_the_choice
            && !container.has_void_list(vendor)
            && let Some(origin) = vendor.names().swarm_variable
            && let Some(items) = env.list(origin)
        {
            return Some(Self { origin, items });
        }
        if let Some(items) = own {
            return Some(Self { origin: vendor.names().variable, items });
        }
        variables::asks_without_list(env).then(|| Self { origin: COUNT, items: vec!["all"] })
    }

    /// Whether a list from variables asks for anything, and the host accepts it from this container.
    pub fn counts(&self, container: &Container, policy: &Policy) -> bool {
        if DeviceList::is_void(&self.items) {
            return false;
        }
        let is_accepted = policy.accepts_variables_of(container);
        if !is_accepted {
            log::warn!(
                "ignoring {}: this host accepts it from privileged containers only",
                self.origin
            );
        }
        is_accepted
    }
}
