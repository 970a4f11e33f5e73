//! The value of `RUNGPU_LEASE`: `<token>.<secret>.<request>`.
//!
//! The token names the lease, and anyone can read it in the ledger. The secret is stored only as a
//! hash. The request is what `rungpuctl run` asked for, as variables in Base64, so that a container
//! which is restarted after that lease has ended can ask for the same. Engines store this value, so
//! later releases must understand it. The first release set the token alone.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::environment::Environment;
use super::token::Token;
use super::variables::{LEASE, TIME};
use crate::gpu::Vendor;

#[derive(Clone, Debug, PartialEq)]
pub struct LeaseKey {
    pub token: Token,
    secret: Option<Token>,
    /// Each `NAME=VALUE`.
    request: Vec<String>,
}

pub fn hash(secret: Token) -> String {
    format!("{:x}", Sha256::digest(secret.0.to_be_bytes()))
}

impl LeaseKey {
    pub(super) fn new(token: Token, secret: Token, request: Vec<String>) -> Self {
        Self { token, secret: Some(secret), request }
    }

    /// The variables that say what the run asked for. A key of the first release has none.
    pub(super) fn request(&self) -> Option<Environment> {
        // Earlier releases wrote the seconds without their unit.
        let with_unit = |entry: &String| {
            let lacks_unit =
                entry.starts_with(TIME) && entry.ends_with(|c: char| c.is_ascii_digit());
            if lacks_unit { format!("{entry}s") } else { entry.clone() }
        };
        (!self.request.is_empty()).then(|| Environment::new(self.request.iter().map(with_unit)))
    }

    /// Whether it is the key to a lease that stores this hash.
    pub fn opens(&self, stored: Option<&str>) -> bool {
        self.secret.is_some_and(|secret| stored == Some(&hash(secret)))
    }

    /// The vendor of the run's GPUs. A key of the first release does not say.
    pub(super) fn vendor(&self) -> Option<Vendor> {
        let env = Environment::new(&self.request);
        Vendor::ALL.into_iter().find(|vendor| env.list(vendor.names().variable).is_some())
    }

    /// The same for the key among a container's variables, if it has a sound one.
    pub fn vendor_in(env: &Environment) -> Option<Vendor> {
        env.filled(LEASE)?.parse::<Self>().ok()?.vendor()
    }
}

impl FromStr for LeaseKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (token, secret, request) = match Vec::from_iter(text.split('.'))[..] {
                [token] => (token, None, ""),
                [token, secret, request] => (token, Some(Token::parse(secret)?), request),
                _ => return None,
            };
            let request = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(request).ok()?).ok()?;
            let request = request.split_terminator('\0').map(str::to_owned).collect();
            Some(Self { token: Token::parse(token)?, secret, request })
        };
        parse().context("a lease is the value that `rungpuctl run` sets, passed on whole")
    }
}

impl fmt::Display for LeaseKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.token)?;
        let request = BASE64_URL_SAFE_NO_PAD.encode(self.request.join("\0"));
        self.secret.map_or(Ok(()), |secret| write!(f, ".{secret}.{request}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_is_read_as_it_was_written(
            token: u128,
            secret: u128,
            request in prop::collection::vec("[A-Z_]{1,9}=[^\0]{0,9}", 0..4),
        ) {
            let key = LeaseKey { token: Token(token), secret: Some(Token(secret)), request };
            prop_assert_eq!(key.to_string().parse::<LeaseKey>().unwrap(), key.clone());
            prop_assert!(key.opens(Some(&hash(Token(secret)))));
            prop_assert!(!key.opens(Some(&hash(Token(!secret)))));
        }
    }
}
