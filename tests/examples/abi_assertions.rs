//! Prints C static assertions that hold only if our kernel structures are laid out as the kernel's headers
//! say. `tests/abi/check` compiles them.

use bareverbs::uverbs::abi::Layout;
use bareverbs::{mlx5, uverbs};

/// The Soft-RoCE provider is private, so its declarations are compiled here once more.
#[allow(dead_code)]
#[path = "../../verbs/src/provider/rxe/abi.rs"]
mod rxe;

const MODULES: &[&[Layout]] = &[
    uverbs::abi::ioctl::LAYOUTS,
    uverbs::abi::verbs::LAYOUTS,
    uverbs::cm::abi::LAYOUTS,
    mlx5::abi::LAYOUTS,
    rxe::LAYOUTS,
];

fn main() {
    for Layout { c_name, size, fields } in MODULES.iter().copied().flatten() {
        println!("STRUCTURE({c_name}, {size})");
        // Newer headers give parts of reserved fields a name.
        for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with("reserved")) {
            println!("FIELD({c_name}, {}, {offset}, {size})", field.trim_start_matches("r#"));
        }
    }
}
