//! How a request ended, and what to check if it failed.

bareverbs_uverbs::coded_enums! {
    /// How a request ended. The codes are mlx5's syndromes.
    ///
    /// Any failure fails the queue pair, and the requests behind it end as [`Flushed`](Self::Flushed).
    Status {
        Success = 0x00 "success",
        LocalLength = 0x01 "local length error",
        LocalOperation = 0x02 "local queue pair operation error",
        LocalProtection = 0x04 "local protection error",
        /// The request was given up because its queue pair had failed or was reset. It may have taken effect.
        Flushed = 0x05 "flushed",
        WindowBind = 0x06 "memory window bind error",
        BadResponse = 0x10 "bad response",
        LocalAccess = 0x11 "local access error",
        RemoteInvalidRequest = 0x12 "remote invalid request",
        RemoteAccess = 0x13 "remote access error",
        RemoteOperation = 0x14 "remote operation error",
        RetriesExceeded = 0x15 "transport retries exceeded",
        RnrRetriesExceeded = 0x16 "receiver-not-ready retries exceeded",
        RemoteAborted = 0x22 "remote aborted",
        /// A failure that this release does not know.
        Other = 0xff "unknown failure",
    }
}

impl Status {
    /// What to check when a request ends this way.
    pub fn advice(self) -> &'static str {
        match self {
            Self::LocalLength => "the message is longer than the receive's buffer, or than the port allows",
            Self::LocalOperation => "the WQE is malformed, or the queue pair cannot do this operation",
            Self::LocalProtection => {
                "check that the buffer is registered on this device, in this queue pair's domain"
            }
            Self::Flushed => {
                "the queue pair had already failed; its first failed completion, or an event, has the cause"
            }
            Self::WindowBind => "check the window's range and rights, and that it was not still bound",
            Self::LocalAccess => "the peer's write with immediate reached for memory that is closed to it",
            Self::RemoteInvalidRequest => {
                "check that the peer's receive is long enough, that both sides use the same MTU and read depth, \
                 and that its queue pair allows this operation"
            }
            Self::RemoteAccess => {
                "check the remote key, address and length, that the peer still exposes the memory, and that \
                 both the memory and its queue pair have this right"
            }
            Self::RemoteOperation => "the peer could not use its own receive; its completion has the cause",
            Self::RetriesExceeded => {
                "the peer does not answer; check that it is alive and has connected its queue pair to this one, \
                 that the GID index, MTU and PSNs agree, and that the network passes RDMA traffic"
            }
            Self::RnrRetriesExceeded => "the peer has posted no receive",
            Self::Success | Self::BadResponse | Self::RemoteAborted | Self::Other => {
                "the kernel's log and the port's counters may say more"
            }
        }
    }
}
