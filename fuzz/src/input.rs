//! Inputs that hold several messages or steps.

/// An input, read from the front. Behind its end come zeros, so that every input means something.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    /// Begins at the first byte.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The next byte, unless the input has ended.
    pub fn step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// The next byte.
    pub fn byte(&mut self) -> u8 {
        self.step().unwrap_or(0)
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let (mut array, taken) = ([0; N], self.take(N));
        array[..taken.len()].copy_from_slice(taken);
        array
    }

    /// What [`Script::chunk`] has written: a length of 16 bits, and up to that many bytes.
    pub fn chunk(&mut self) -> &'a [u8] {
        let len = u16::from_be_bytes(self.array());
        self.take(len.into())
    }

    /// All that is left.
    pub fn rest(&mut self) -> &'a [u8] {
        self.take(usize::MAX)
    }

    fn take(&mut self, len: usize) -> &'a [u8] {
        let (front, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        front
    }
}

/// A seed, written for an [`Input`] to read.
#[derive(Clone, Default)]
#[must_use]
pub struct Script(Vec<u8>);

impl Script {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one byte.
    pub fn byte(self, byte: u8) -> Self {
        self.bytes([byte])
    }

    /// Adds bytes as they are.
    pub fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend(bytes.as_ref());
        self
    }

    /// Adds bytes behind their length.
    pub fn chunk(self, bytes: impl AsRef<[u8]>) -> Self {
        let len = u16::try_from(bytes.as_ref().len()).expect("a chunk is shorter than 64 KiB");
        self.bytes(len.to_be_bytes()).bytes(bytes)
    }
}

impl From<Script> for Vec<u8> {
    fn from(script: Script) -> Self {
        script.0
    }
}
