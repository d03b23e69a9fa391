//! Encoding of one `RDMA_VERBS_IOCTL` request.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::abi::ioctl::{Attribute, Header, INLINE_INPUT_BYTES, Method, attribute_flag, driver};
use crate::{DeviceFile, DriverData};

const MAX_ATTRIBUTES: usize = 16;

#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
struct Encoded {
    header: Header,
    attributes: [Attribute; MAX_ATTRIBUTES],
}

/// A request under construction. It borrows its inputs and outputs until [`Context::execute`] has run it.
///
/// [`Context::execute`]: crate::Context::execute
#[derive(Debug)]
#[must_use]
pub struct Command<'a> {
    encoded: Encoded,
    /// The attribute into which the kernel writes the new handle or file descriptor.
    created: Option<usize>,
    too_large: bool,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Command<'a> {
    /// Begins a call of `method`.
    pub fn new(method: Method) -> Self {
        let mut encoded = Encoded::new_zeroed();
        encoded.header.object_id = method.object;
        encoded.header.method_id = method.id;
        Self { encoded, created: None, too_large: false, borrows: PhantomData }
    }

    fn push(mut self, attr_id: u16, len: usize, data: u64) -> Self {
        let next = self.encoded.attributes.get_mut(usize::from(self.encoded.header.num_attrs));
        match (next, u16::try_from(len)) {
            (Some(next), Ok(len)) => {
                *next = Attribute { attr_id, len, flags: attribute_flag::MANDATORY, attr_data: 0, data };
                self.encoded.header.num_attrs += 1;
            }
            _ => self.too_large = true,
        }
        self
    }

    /// Adds an input. An empty one is left out.
    pub fn input<T: IntoBytes + Immutable + ?Sized>(self, id: u16, value: &'a T) -> Self {
        let bytes = value.as_bytes();
        match bytes.len() {
            0 => self,
            len @ ..=INLINE_INPUT_BYTES => {
                let mut data = [0; INLINE_INPUT_BYTES];
                data[..len].copy_from_slice(bytes);
                self.push(id, len, u64::from_ne_bytes(data))
            }
            len => self.push(id, len, bytes.as_ptr().expose_provenance() as u64),
        }
    }

    /// Adds room for an output. An empty one is left out.
    pub fn output<T: IntoBytes + FromBytes + ?Sized>(self, id: u16, value: &'a mut T) -> Self {
        match value.as_mut_bytes() {
            [] => self,
            bytes => self.push(id, bytes.len(), bytes.as_mut_ptr().expose_provenance() as u64),
        }
    }

    /// Adds an enumeration value or a set of flags, which the kernel takes as eight bytes.
    pub fn constant(self, id: u16, value: impl Into<u64>) -> Self {
        self.push(id, size_of::<u64>(), value.into())
    }

    /// Names an existing object.
    pub fn handle(self, id: u16, handle: u32) -> Self {
        self.push(id, 0, handle.into())
    }

    /// Names an existing file descriptor.
    pub fn fd(self, id: u16, fd: BorrowedFd<'a>) -> Self {
        self.push(id, 0, fd.as_raw_fd() as u64)
    }

    /// Asks for a new object or file descriptor, whose number the call returns.
    pub fn creates(mut self, id: u16) -> Self {
        self.created = Some(self.encoded.header.num_attrs.into());
        self.push(id, 0, 0)
    }

    /// Adds the provider's own request and response.
    pub fn driver_data(self, data: DriverData<'a>) -> Self {
        self.input(driver::UHW_IN, data.request).output(driver::UHW_OUT, data.response)
    }

    /// Runs the request, and returns the number of what it created, or else 0.
    ///
    /// # Safety
    /// As for [`Context::execute`](crate::Context::execute).
    pub(crate) unsafe fn run(mut self, file: &dyn DeviceFile, driver_id: u32) -> io::Result<u32> {
        if self.too_large {
            return Err(io::Error::from_raw_os_error(libc::E2BIG));
        }
        let header = &mut self.encoded.header;
        let length = size_of::<Header>() + usize::from(header.num_attrs) * size_of::<Attribute>();
        header.length = length as u16;
        header.driver_id = driver_id;
        // SAFETY: the attributes point to live borrows, and the caller answers for what those hold.
        unsafe { file.ioctl(&mut self.encoded.as_mut_bytes()[..length]) }?;
        Ok(self.created.map_or(0, |index| self.encoded.attributes[index].data as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::ioctl::method;

    #[test]
    fn inputs_travel_inline_up_to_eight_bytes_and_outputs_never() {
        let (short, long, mut answer) = ([1u8, 2, 3], [7u8; 9], 0u32);
        let answer_address = &raw const answer as u64;
        let command = Command::new(method::CQ_CREATE)
            .input(1, &short)
            .input(2, &long)
            .output(3, &mut answer)
            .input(4, &());
        let encoded: Vec<_> =
            command.encoded.attributes[..3].iter().map(|a| (a.attr_id, a.len, a.data)).collect();
        let inline = u64::from_ne_bytes([1, 2, 3, 0, 0, 0, 0, 0]);
        assert_eq!(encoded, [(1, 3, inline), (2, 9, long.as_ptr() as u64), (3, 4, answer_address)]);
        assert_eq!(command.encoded.header.num_attrs, 3);
    }

    #[test]
    fn an_attribute_longer_than_its_length_field_is_not_truncated() {
        let huge = vec![0u8; 0x1_0009];
        assert!(Command::new(method::CQ_CREATE).input(1, huge.as_slice()).too_large);
    }
}
