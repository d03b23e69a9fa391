//! The payload of every message: its number, words that depend on it, and a checksum of both.

use anyhow::{Result, bail, ensure};

use super::protocol::WorkerId;

const WORD: usize = size_of::<u64>();
/// A number and a checksum.
pub const LEAST_BYTES: usize = 2 * WORD;
const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads every bit of `value` over the result.
pub fn scramble(value: u64) -> u64 {
    let mixed = (value ^ value >> 31).wrapping_mul(ODD);
    let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed ^ mixed >> 32
}

/// Names one direction of one connection, so that a record that strays into another fails its checksum.
#[derive(Debug, Clone, Copy)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64, from: WorkerId, to: WorkerId) -> Self {
        Self(scramble(seed ^ scramble(u64::from(from) << 32 | u64::from(to))))
    }

    /// Random bits that both ends can work out for a number.
    pub fn dice(self, number: u64) -> u64 {
        scramble(self.0.wrapping_add(number))
    }

    /// A record's length, of at most `most` bytes.
    pub fn length(self, number: u64, most: usize) -> usize {
        LEAST_BYTES + (((self.dice(number) >> 32) * (most - LEAST_BYTES + 1) as u64) >> 32) as usize
    }

    /// Fills `record`, which has at least [`LEAST_BYTES`].
    pub fn stamp(self, number: u64, record: &mut [u8]) {
        let (content, checksum) = record.split_at_mut(record.len() - WORD);
        let (words, rest) = content.as_chunks_mut::<WORD>();
        let mut filler = self.dice(number);
        for word in words.iter_mut() {
            filler = filler.wrapping_add(ODD);
            *word = filler.to_le_bytes();
        }
        words[0] = number.to_le_bytes();
        rest.fill(filler as u8);
        checksum.copy_from_slice(&self.checksum(content).to_le_bytes());
    }

    /// Fails unless `record` is whole, and is the one that is due.
    pub fn check(self, due: u64, record: &[u8]) -> Result<()> {
        let whole = record.split_last_chunk::<WORD>().and_then(|(content, checksum)| {
            content.first_chunk().filter(|_| self.checksum(content) == u64::from_le_bytes(*checksum))
        });
        let Some(&number) = whole else {
            bail!("record {due} is damaged: its {} bytes do not match their checksum", record.len());
        };
        let number = u64::from_le_bytes(number);
        ensure!(number >= due, "record {number} was doubled: it came again where {due} was due");
        ensure!(number == due, "record {due} was lost or reordered: {number} came in its place");
        Ok(())
    }

    /// Fletcher's two sums, over 64-bit words.
    fn checksum(self, content: &[u8]) -> u64 {
        let (words, rest) = content.as_chunks::<WORD>();
        let last =
            rest.iter().fold(content.len() as u64, |word, &byte| word.rotate_left(8) ^ u64::from(byte));
        let (mut sum, mut sum_of_sums) = (self.0, scramble(last));
        for word in words {
            sum = sum.wrapping_add(u64::from_le_bytes(*word));
            sum_of_sums = sum_of_sums.wrapping_add(sum);
        }
        sum.wrapping_add(scramble(sum_of_sums))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_cut_or_foreign_key_is_noticed() {
        let key = Key::new(7, 1, 2);
        for len in LEAST_BYTES..70 {
            let mut record = vec![0; len];
            key.stamp(5, &mut record);
            key.check(5, &record).unwrap();
            assert!(Key::new(7, 2, 1).check(5, &record).is_err());
            assert!((0..len).all(|cut| key.check(5, &record[..cut]).is_err()));
            for bit in 0..len * 8 {
                let mut flipped = record.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert!(key.check(5, &flipped).unwrap_err().to_string().contains("damaged"));
            }
        }
    }
}
