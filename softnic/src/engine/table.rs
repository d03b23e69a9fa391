//! Objects by their numbers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasherDefault, Hasher};

use super::Refused;

/// The doors choose the numbers, so one multiplication spreads them well enough.
#[derive(Default)]
struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

pub(super) struct Table<T>(HashMap<u32, Box<T>, BuildHasherDefault<NumberHasher>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Table<T> {
    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<&T> {
        self.0.get(&number).map(|object| &**object)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(&number).map(|object| &mut **object)
    }

    pub(super) fn add(&mut self, number: u32, object: T) -> Result<(), Refused> {
        let Entry::Vacant(place) = self.0.entry(number) else { return Err(Refused::InUse) };
        place.insert(Box::new(object));
        Ok(())
    }

    pub(super) fn remove(&mut self, number: u32) -> Result<Box<T>, Refused> {
        self.0.remove(&number).ok_or(Refused::Missing)
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut().map(|object| &mut **object)
    }
}
