//! Objects by their numbers.
//!
//! A message looks up several, so this is a hash table cut down to that: open addressing, at most half full.

use super::Refused;

const FEWEST_PLACES: usize = 16;

pub(super) struct Table<T> {
    /// A power of two. An object lies at its home or behind it, with no vacant place in between.
    places: Vec<Option<(u32, Box<T>)>>,
    mask: usize,
    len: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::with_places(FEWEST_PLACES)
    }
}

impl<T> Table<T> {
    fn with_places(count: usize) -> Self {
        Self { places: (0..count).map(|_| None).collect(), mask: count - 1, len: 0 }
    }

    #[inline(always)]
    fn wrap(&self, index: usize) -> usize {
        index & self.mask
    }

    /// The place that holds `number`, or else the vacant one where it belongs. The doors choose the numbers, so
    /// one multiplication spreads them well enough.
    #[inline(always)]
    fn find(&self, number: u32) -> usize {
        let mut index = (number.wrapping_mul(0x9e37_79b1) >> 7) as usize;
        loop {
            index = self.wrap(index);
            // SAFETY: the mask is less than the number of places.
            unsafe { std::hint::assert_unchecked(index < self.places.len()) };
            match &self.places[index] {
                Some((other, _)) if *other != number => index += 1,
                _ => return index,
            }
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, number: u32) -> Option<&T> {
        let (_, object) = self.places[self.find(number)].as_ref()?;
        Some(object)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let index = self.find(number);
        let (_, object) = self.places[index].as_mut()?;
        Some(object)
    }

    pub(super) fn add(&mut self, number: u32, object: T) -> Result<(), Refused> {
        if self.get(number).is_some() {
            return Err(Refused::InUse);
        }
        if 2 * self.len >= self.places.len() {
            let larger = Self { len: self.len, ..Self::with_places(2 * self.places.len()) };
            std::mem::replace(self, larger).places.into_iter().flatten().for_each(|entry| self.place(entry));
        }
        self.place((number, Box::new(object)));
        self.len += 1;
        Ok(())
    }

    fn place(&mut self, entry: (u32, Box<T>)) {
        let index = self.find(entry.0);
        self.places[index] = Some(entry);
    }

    pub(super) fn remove(&mut self, number: u32) -> Result<Box<T>, Refused> {
        let mut index = self.find(number);
        let (_, object) = self.places[index].take().ok_or(Refused::Missing)?;
        self.len -= 1;
        // The gap must not cut those behind it off from their homes.
        loop {
            index = self.wrap(index + 1);
            let Some(entry) = self.places[index].take() else { return Ok(object) };
            self.place(entry);
        }
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().flatten().map(|(_, object)| &mut **object)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map() {
        let (mut table, mut oracle, mut random) = (Table::default(), HashMap::new(), 1u64);
        for step in 0..50_000u32 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let number = (random >> 33) as u32 % 700 * 4099;
            if random >> 63 == 0 {
                assert_eq!(table.add(number, step).is_ok(), *oracle.entry(number).or_insert(step) == step);
            } else {
                assert_eq!(table.remove(number).ok().map(|step| *step), oracle.remove(&number));
            }
        }
        assert!(oracle.iter().all(|(&number, step)| table.get(number) == Some(step)));
        assert_eq!(table.values_mut().count(), oracle.len());
    }
}
