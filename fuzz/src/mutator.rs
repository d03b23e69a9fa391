//! Blind mutations of the seeds, the same on every run.

/// Values at which lengths, counts and indices tend to go wrong.
const EDGES: [u8; 10] = [0, 1, 2, 0x0f, 0x10, 0x1b, 0x40, 0x7f, 0x80, 0xff];

pub(crate) struct Mutator<'a> {
    seeds: &'a [Vec<u8>],
    max_len: usize,
    state: u64,
}

impl<'a> Mutator<'a> {
    pub(crate) fn new(seeds: &'a [Vec<u8>], max_len: usize) -> Self {
        Self { seeds, max_len, state: 0 }
    }

    /// A number up to and including `most`. The generator is our own, so no update of a crate changes a test.
    fn up_to(&mut self, most: usize) -> usize {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.state >> 33) as usize % (most + 1)
    }

    fn seed(&mut self) -> &'a [u8] {
        let seeds = self.seeds;
        &seeds[self.up_to(seeds.len() - 1)]
    }

    fn mutate(&mut self, bytes: &mut Vec<u8>) {
        let start = self.up_to(bytes.len());
        let run = start..bytes.len().min(start + (1 << self.up_to(3)));
        let (edge, any) = (EDGES[self.up_to(EDGES.len() - 1)], self.up_to(255) as u8);
        let first = bytes.get(start).copied().unwrap_or(0);
        let mut replace_first = |byte| drop(bytes.splice(start..run.end.min(start + 1), [byte]));
        match self.up_to(9) {
            0 | 1 => replace_first(first ^ 1 << (any % 8)),
            2 => replace_first(first.wrapping_add(any % 9).wrapping_sub(4)),
            3 => replace_first(any),
            4 => replace_first(edge),
            5 | 6 => bytes[run].fill(edge),
            7 => drop(bytes.drain(run)),
            8 => bytes.truncate(start),
            _ => {
                let other = self.seed();
                let piece = &other[self.up_to(other.len())..];
                bytes.splice(start..start, piece[..self.up_to(piece.len())].iter().copied());
            }
        }
    }
}

impl Iterator for Mutator<'_> {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        let mut bytes = self.seed().to_vec();
        (0..=self.up_to(3)).for_each(|_| self.mutate(&mut bytes));
        bytes.truncate(self.max_len);
        Some(bytes)
    }
}
