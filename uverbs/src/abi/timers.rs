//! The five-bit codes of the transport's two timers.

use std::time::Duration;

const CODES: u8 = 32;

/// The time that an acknowledgement timeout's code stands for.
pub fn ack_timeout(code: u8) -> Duration {
    match code % CODES {
        0 => Duration::MAX,
        exponent => Duration::from_nanos(4096 << exponent),
    }
}

/// The time that a receiver-not-ready delay's code stands for: 10, 20, 30, 40, 60, 80, 120 µs and so on, with
/// 0 as the last step.
pub fn rnr_delay(code: u8) -> Duration {
    let step = if code.is_multiple_of(CODES) { CODES } else { code % CODES };
    Duration::from_micros(match step {
        1 => 10,
        even if even.is_multiple_of(2) => 10 << (even / 2),
        odd => 15 << (odd / 2),
    })
}

/// The code of the shortest step of `timer` that lasts `wanted`, or else of its longest.
pub fn code_for(wanted: Duration, timer: fn(u8) -> Duration) -> u8 {
    (1..CODES).find(|&code| timer(code) >= wanted).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_stand_for_the_times_of_the_specification() {
        let delays = [1, 2, 3, 4, 5, 12, 13, 31, 0].map(|code| rnr_delay(code).as_micros());
        assert_eq!(delays, [10, 20, 30, 40, 60, 640, 960, 491_520, 655_360]);
        assert_eq!(ack_timeout(14).as_micros(), 67_108);
    }

    #[test]
    fn times_round_up_to_a_code() {
        assert_eq!(code_for(Duration::from_millis(67), ack_timeout), 14);
        assert_eq!(code_for(Duration::from_millis(68), ack_timeout), 15);
        assert_eq!(code_for(Duration::ZERO, ack_timeout), 1, "0 would mean for ever");
        assert_eq!(code_for(Duration::MAX, ack_timeout), 0);
        assert_eq!(code_for(Duration::from_secs(9), rnr_delay), 0);
    }
}
