//! The bytes that `--verify` sends. They depend on the message and on their place in it, so data that is
//! stale, shifted or meant for another queue does not pass.

use anyhow::{Result, bail};

/// The messages of one queue in one direction.
#[derive(Debug, Clone, Copy)]
pub struct Pattern {
    seed: u64,
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(GOLDEN_RATIO);
    value ^ value >> 29
}

impl Pattern {
    /// Both sides must give the same `stream`, and no other queue that number.
    pub fn new(stream: u64) -> Self {
        Self { seed: mix(mix(stream.wrapping_add(1))) }
    }

    /// Within a lap of 256 messages, no two have the same byte in the same place.
    fn words(self, message: u64) -> impl Iterator<Item = [u8; 8]> {
        let lap = mix(self.seed ^ message >> 8);
        let step = u64::from_ne_bytes([message as u8; 8]);
        (1u64..)
            .map(move |index| (mix(lap.wrapping_add(index.wrapping_mul(GOLDEN_RATIO))) ^ step).to_le_bytes())
    }

    /// Writes message number `message`.
    pub fn fill(self, message: u64, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut();
        let mut source = self.words(message);
        words.iter_mut().zip(&mut source).for_each(|(word, value)| *word = value);
        tail.iter_mut().zip(source.flatten()).for_each(|(byte, value)| *byte = value);
    }

    /// Fails, naming the first wrong byte, unless `bytes` are what [`fill`](Self::fill) wrote.
    pub fn check(self, message: u64, bytes: &[u8]) -> Result<()> {
        let (words, tail) = bytes.as_chunks();
        let mut source = self.words(message);
        if words.iter().zip(&mut source).all(|(word, value)| *word == value)
            && tail.iter().zip(source.flatten()).all(|(byte, value)| *byte == value)
        {
            return Ok(());
        }
        let pairs = bytes.iter().zip(self.words(message).flatten()).enumerate();
        let mut wrong = pairs.filter(|(_, (found, wanted))| *found != wanted);
        let Some((offset, (found, wanted))) = wrong.next() else { return Ok(()) };
        bail!(
            "verification failed: byte {offset} of message {message} is {found:#04x}, not {wanted:#04x} \
             ({} of its {} bytes differ)",
            wrong.count() + 1,
            bytes.len()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_wrong_bit_is_found_and_named() {
        let pattern = Pattern::new(3);
        for len in [1, 7, 8, 9, 67] {
            let mut bytes = vec![0; len];
            pattern.fill(41, &mut bytes);
            pattern.check(41, &bytes).unwrap();
            for bit in 0..len * 8 {
                bytes[bit / 8] ^= 1 << (bit % 8);
                let error = pattern.check(41, &bytes).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {} of message 41", bit / 8)), "{error}");
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn stale_shifted_and_foreign_data_fail() {
        let mut bytes = [0; 64];
        Pattern::new(3).fill(41, &mut bytes);
        assert!(Pattern::new(3).check(42, &bytes[..1]).is_err());
        assert!(Pattern::new(3).check(41 + 256, &bytes).is_err());
        assert!(Pattern::new(3).check(41, &bytes[8..]).is_err());
        assert!(Pattern::new(4).check(41, &bytes).is_err());
    }
}
