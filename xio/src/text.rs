//! A peer's text, which ends up in logs and on terminals.

/// What `escape_debug` escapes although it is harmless.
const PLAIN: [char; 3] = ['\'', '"', '\\'];

/// With whatever a terminal would act on, or not show, escaped.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for piece in text.split_inclusive(PLAIN) {
        let (run, plain) = piece.split_at(piece.trim_end_matches(PLAIN).len());
        safe.extend(run.escape_debug().chain(plain.chars()));
    }
    safe
}

pub(crate) fn is_printable(text: &str) -> bool {
    printable(text) == text
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_is_harmful_is_escaped() {
        assert_eq!(super::printable("the \"café's\" \\"), "the \"café's\" \\");
        assert_eq!(super::printable("\x1b[2J\n\u{9b}\u{202e}"), r"\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
