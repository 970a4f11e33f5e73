//! The random name of a lease.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use rungpu_linux::life::Life;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use siphasher::sip128::SipHasher13;

/// The token of a job's first lease is also the job's id.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Token(pub u128);

impl Token {
    const SHORT_ID_BITS: u128 = 0xfff_ffff << 32;

    /// The id of the job of a container that has begun without a lease.
    pub fn of_life(life: &Life) -> Self {
        Self(SipHasher13::new().hash(&life.fingerprint().to_le_bytes()).as_u128())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let well_formed = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(text, 16).ok().filter(|_| well_formed).map(Self)
    }

    /// What tells jobs of one name apart. A waiter keeps it when it is granted.
    pub fn short_id(self) -> String {
        format!("{:07x}", (self.0 & Self::SHORT_ID_BITS) >> Self::SHORT_ID_BITS.trailing_zeros())
    }

    pub fn with_short_id_of(self, other: Self) -> Self {
        Self(self.0 & !Self::SHORT_ID_BITS | other.0 & Self::SHORT_ID_BITS)
    }

    /// Its last bits, which are random in every token.
    pub fn random_part(self) -> u64 {
        u64::try_from(self.0 & u128::from(u64::MAX)).unwrap_or_default()
    }
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).context("the token of a lease is 32 hexadecimal digits")
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl Serialize for Token {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Token {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
