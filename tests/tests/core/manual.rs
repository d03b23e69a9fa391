//! The manual's links lead somewhere, and the tutorial shows the program that is run.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()))
}

/// A page's prose and its blocks of code, by turns.
fn parts(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```")
}

fn anchors(page: &str) -> Vec<String> {
    let headings = parts(page).step_by(2).flat_map(str::lines).filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let files = [root(), root().join("docs")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let pages =
        files.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()));
    let (mut checked, mut broken) = (0, Vec::new());
    for path in pages {
        let page = read(&path);
        let links = parts(&page).step_by(2).flat_map(|prose| prose.split("](").skip(1));
        for link in links.filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            checked += 1;
            if !target.exists() || !anchor.is_empty() && !anchors(&read(&target)).contains(&anchor.to_owned())
            {
                broken.push(format!("{link} in {}", path.display()));
            }
        }
    }
    assert!(checked > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_tutorial_shows_the_whole_of_its_example() {
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with("//");
    let page = read(&root().join("docs/tutorial.md"));
    let blocks = parts(&page).filter_map(|part| part.strip_prefix("rust\n"));
    let shown: Vec<_> = blocks.flat_map(str::lines).map(str::trim).filter(is_code).collect();

    let example = read(&root().join("verbs/examples/tutorial.rs"));
    let body = example.replace("fn main() -> bareverbs::Result<()> {", "").replace("Ok(())\n}", "");
    assert_eq!(shown, body.lines().map(str::trim).filter(is_code).collect::<Vec<_>>());
}
