//! Descriptors in files.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bareverbs_uverbs::Process;

use super::{Descriptor, MAGIC, MAX_TEXT_BYTES, refuse};
use crate::{Error, ErrorKind, Result};

/// A file may come from another host over a shared file system, which sends no notification.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How long a bad file must stay as it is before it no longer counts as being copied.
const SETTLES_IN: Duration = Duration::from_secs(1);

/// A file that [`Descriptor::save`] has created. Dropping this removes it, unless another has taken its place.
#[derive(Debug)]
#[must_use = "dropping it removes the file"]
pub struct DescriptorFile {
    path: PathBuf,
    /// Held open, so that no other file can have its inode number.
    file: Option<File>,
    process: Process,
}

impl DescriptorFile {
    /// Writes under another name and then links, so that a reader never sees half, and nothing is replaced.
    pub(super) fn create(path: &Path, text: &str) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(path)?;
            let draft = path.with_file_name(format!(".bareverbs-{:016x}", RandomState::new().hash_one(())));
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            let linked = writeln!(file, "{text}").and_then(|()| fs::hard_link(&draft, &path));
            let _ = fs::remove_file(&draft);
            linked.map(|()| Self { path, file: Some(file), process: Process::current() })
        };
        create().map_err(|cause: io::Error| {
            let error = match cause.kind() {
                io::ErrorKind::AlreadyExists => {
                    Error::invalid("it exists").advice("remove it if it is left from an earlier run")
                }
                _ => cause.into(),
            };
            error.context(format_args!("cannot create {}", path.display()))
        })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Leaves the file in place.
    pub fn keep(mut self) {
        self.file = None;
    }
}

impl Drop for DescriptorFile {
    fn drop(&mut self) {
        if self.process.is_current()
            && let Some(Ok(ours)) = self.file.as_ref().map(File::metadata)
            && let Ok(there) = fs::symlink_metadata(&self.path)
            && (there.dev(), there.ino()) == (ours.dev(), ours.ino())
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(super) fn load<D: Descriptor>(path: &Path) -> Result<D> {
    read(path).and_then(|bytes| parse(&bytes)).map_err(|error| error.context(path.display()))
}

pub(super) fn wait_for<D: Descriptor>(path: &Path, timeout: Duration) -> Result<D> {
    let start = Instant::now();
    let (mut seen, mut seen_since) = (None, start);
    loop {
        let is_late = start.elapsed() >= timeout;
        let error = match read(path) {
            Ok(bytes) => match parse(&bytes) {
                Ok(descriptor) => return Ok(descriptor),
                Err(error) => {
                    if seen.as_ref() != Some(&bytes) {
                        (seen, seen_since) = (Some(bytes), Instant::now());
                    }
                    (is_late || seen_since.elapsed() >= SETTLES_IN).then_some(error)
                }
            },
            Err(error) if error.kind() == ErrorKind::NotFound => is_late.then(|| {
                Error::new(ErrorKind::TimedOut, format_args!("no descriptor came within {timeout:?}"))
            }),
            Err(error) => Some(error),
        };
        match error {
            Some(error) => return Err(error.context(path.display())),
            None => std::thread::sleep(LOOK_EVERY),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    // Opening a pipe would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(Error::invalid("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_TEXT_BYTES {
        return Err(refuse(format_args!("is oversized: the limit is {MAX_TEXT_BYTES} bytes")));
    }
    Ok(bytes)
}

/// Reads the binary form, or the text form in UTF-8 or in the UTF-16 that Windows tools write.
pub(super) fn parse<D: Descriptor>(bytes: &[u8]) -> Result<D> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        _ if bytes.starts_with(&MAGIC) => D::from_bytes(bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => D::from_text(&utf16(u16::from_le_bytes)),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => D::from_text(&utf16(u16::from_be_bytes)),
        _ => D::from_text(&String::from_utf8_lossy(bytes)),
    }
}
