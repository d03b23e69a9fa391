//! Each figure in docs/limits.md is that of the constant, or the option's default, that its row names.

use std::fs;
use std::path::Path;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn sources(folder: &Path) -> String {
    let read = |path: &Path| if path.is_dir() { sources(path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

/// A figure such as `1,024` or `16 KiB`.
fn stated(cell: &str) -> u64 {
    let (number, unit) = cell.split_once(' ').unwrap_or((cell, "B"));
    let power = ["B", "KiB", "MiB", "GiB"].iter().position(|&known| known == unit).expect(cell);
    number.replace(',', "").parse::<u64>().expect(cell) << (10 * power)
}

/// A number, a shift, or the end of a range.
fn evaluate(expression: &str) -> Option<u64> {
    let last = expression.rsplit("..=").next()?.replace(['_', ' '], "");
    let (number, shift) = last.split_once("<<").unwrap_or((&last, "0"));
    Some(number.parse::<u64>().ok()? << shift.parse::<u32>().ok()?)
}

fn defined(source: &str, name: &str) -> Vec<u64> {
    let declaration = format!(" {name}: ");
    let definitions = source.split(&declaration).skip(1).filter_map(|rest| rest.lines().next());
    definitions.filter_map(|line| evaluate(line.split_once(" = ")?.1.trim_end_matches([';', ',']))).collect()
}

#[test]
fn the_table_agrees_with_the_code() {
    let page = fs::read_to_string(format!("{ROOT}/docs/limits.md")).unwrap();
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with('|')).skip(2).collect();
    assert!(rows.len() > 30);
    for row in rows {
        let cells: Vec<_> = row.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        let ["", _, figure, _, place, ""] = cells[..] else { panic!("{row}") };
        let (folder, name) = place.split_once("` `").expect(row);
        let values = defined(&sources(&Path::new(ROOT).join(folder).join("src")), name);
        assert!(values.contains(&stated(figure)), "the code has {values:?} for this row:\n{row}");
    }
}
