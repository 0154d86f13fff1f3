//! Checks that the manual's links work, and that the code names only pages that exist.
#![allow(clippy::unwrap_used)]

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// The pages of the manual that are outside its folder.
const TOP_PAGES: [&str; 3] = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"];
const MANUAL_FOLDER: &str = "docs";
/// The folders that hold no source of ours.
const SKIPPED_FOLDERS: [&str; 4] = [".git", "target", "node_modules", "dist"];

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let mut pages = Vec::from(TOP_PAGES.map(|name| repository().join(name)));
    pages.extend(manual_pages());

    let mut problems = Vec::new();
    for path in &pages {
        for link in Page::read(path).links {
            if let Some(problem) = find_problem(path, &link) {
                problems.push(format!("{}: `{link}` {problem}", display(path)));
            }
        }
    }
    assert_none(&problems);
}

#[test]
fn every_page_that_the_code_names_exists() {
    let mut problems = Vec::new();
    for path in files_under(&repository()) {
        if is_markdown(&path) {
            continue;
        }
        // A file that is not text names no page.
        let Ok(text) = fs::read_to_string(&path) else {
            continue;
        };
        for page in pages_named_in(&text) {
            if !repository().join(page).is_file() {
                problems.push(format!("{}: `{page}` does not exist", display(&path)));
            }
        }
    }
    assert_none(&problems);
}

#[test]
fn the_index_links_to_every_page() {
    let index = repository().join(MANUAL_FOLDER).join("README.md");
    let linked: HashSet<PathBuf> = Page::read(&index)
        .links
        .iter()
        .filter_map(|link| target_file(&index, link))
        .collect();

    let mut problems = Vec::new();
    for page in manual_pages() {
        if page != index && !linked.contains(&page) {
            problems.push(format!(
                "{}: no link to {}",
                display(&index),
                display(&page)
            ));
        }
    }
    assert_none(&problems);
}

#[test]
fn anchors_follow_githubs_rules() {
    let page = Page::parse("# The `--end-user` flag, E2B's way\n## Limits\n## Limits\n## a_b & c");
    let expected = [
        "the---end-user-flag-e2bs-way",
        "limits",
        "limits-1",
        "a_b--c",
    ];
    assert_eq!(page.anchors, HashSet::from(expected.map(String::from)));
}

#[test]
fn links_are_found_in_every_form_outside_code() {
    let text = "[a](one) ![b](two) <img src=\"three\"> `[c](no)` [d][four]\n\n[four]: four";
    assert_eq!(Page::parse(text).links, ["one", "two", "three", "four"]);
}

#[track_caller]
fn assert_none(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}

// The repository's files.

fn repository() -> PathBuf {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    crate_folder.join("../..").canonicalize().unwrap()
}

/// A path as it is written from the top of the repository.
fn display(path: &Path) -> String {
    let relative = path.strip_prefix(repository()).unwrap_or(path);
    relative.display().to_string()
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn manual_pages() -> Vec<PathBuf> {
    let mut pages = files_under(&repository().join(MANUAL_FOLDER));
    pages.retain(|path| is_markdown(path));
    pages
}

/// The regular files in a folder at any depth, sorted, without what tools have generated.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let entry = entry.unwrap();
        let path = entry.path();
        let kind = entry.file_type().unwrap();
        if kind.is_file() {
            files.push(path);
        } else if kind.is_dir() && !is_generated(&path) {
            files.extend(files_under(&path));
        }
    }
    files.sort();
    files
}

fn is_generated(folder: &Path) -> bool {
    // Cargo tags its target folder, whatever that is called.
    let is_cache = folder.join("CACHEDIR.TAG").exists();
    is_cache || SKIPPED_FOLDERS.iter().any(|name| folder.ends_with(name))
}

/// The paths of the manual's pages that a source file mentions.
fn pages_named_in(text: &str) -> Vec<&str> {
    let is_in_path = |letter: char| letter.is_ascii_alphanumeric() || "/._-".contains(letter);
    let mut pages = Vec::new();
    for (start, _) in text.match_indices("docs/") {
        let rest = &text[start..];
        let length = rest.find(|letter| !is_in_path(letter));
        // A full stop after the path ends a sentence.
        let path = rest[..length.unwrap_or(rest.len())].trim_end_matches('.');

        let word_before = text[..start].rsplit(char::is_whitespace).next();
        let is_in_url = word_before.is_some_and(|word| word.contains("://"));
        if path.ends_with(".md") && !is_in_url {
            pages.push(path);
        }
    }
    pages
}

// Links.

/// Says what is wrong with a link on the page at `from`, if anything is.
fn find_problem(from: &Path, link: &str) -> Option<&'static str> {
    let is_external = link.contains("://") || link.starts_with("mailto:");
    if is_external {
        return None;
    }
    let Some(target) = target_file(from, link) else {
        return Some("leads to no file");
    };

    let (_file, anchor) = link.split_once('#')?;
    let anchor = percent_decode_str(anchor).decode_utf8_lossy().into_owned();
    if is_markdown(&target) && !Page::read(&target).anchors.contains(&anchor) {
        return Some("leads to no heading");
    }
    None
}

/// The file or folder that a link on the page at `from` leads to, if that exists.
fn target_file(from: &Path, link: &str) -> Option<PathBuf> {
    let file = link.split_once('#').map_or(link, |(file, _anchor)| file);
    if file.is_empty() {
        return Some(from.to_owned());
    }
    let file = percent_decode_str(file).decode_utf8_lossy().into_owned();
    let path = match file.strip_prefix('/') {
        Some(from_top) => repository().join(from_top),
        None => from.parent()?.join(&file),
    };
    path.canonicalize().ok()
}

/// What a Markdown page links to, and the anchors that it offers.
#[derive(Default)]
struct Page {
    /// The targets of the page's links and images, in Markdown or in HTML.
    links: Vec<String>,
    anchors: HashSet<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        match fs::read_to_string(path) {
            Ok(text) => Self::parse(&text),
            Err(error) => panic!("cannot read {}: {error}", display(path)),
        }
    }

    fn parse(markdown: &str) -> Self {
        let mut page = Self::default();
        // The text since the last heading began, which at that heading's end is its title.
        let mut title = String::new();
        for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Html(html) | Event::InlineHtml(html) => page.add_html(&html),
                Event::Start(Tag::Heading { .. }) => title.clear(),
                Event::Text(text) | Event::Code(text) => title.push_str(&text),
                Event::End(TagEnd::Heading(_)) => page.add_heading(&title),
                _ => {}
            }
        }
        page
    }

    fn add_html(&mut self, html: &str) {
        self.links.extend(attribute_values(html, "href"));
        self.links.extend(attribute_values(html, "src"));
        self.anchors.extend(attribute_values(html, "id"));
        self.anchors.extend(attribute_values(html, "name"));
    }

    /// Adds the anchor that GitHub gives a heading: the title in lower case, without punctuation,
    /// and with a hyphen for each space. A repeated title gets `-1`, `-2` and so on.
    fn add_heading(&mut self, title: &str) {
        let mut slug = title.trim().to_lowercase().replace(' ', "-");
        slug.retain(|letter| letter.is_alphanumeric() || letter == '-' || letter == '_');

        let mut anchor = slug.clone();
        let mut repeats = 0;
        while self.anchors.contains(&anchor) {
            repeats += 1;
            anchor = format!("{slug}-{repeats}");
        }
        self.anchors.insert(anchor);
    }
}

/// The double-quoted values of one attribute in a piece of HTML.
fn attribute_values(html: &str, attribute: &str) -> Vec<String> {
    let opening = format!(" {attribute}=\"");
    html.split(&opening)
        .skip(1)
        .filter_map(|rest| rest.split_once('"'))
        .map(|(value, _rest)| value.to_owned())
        .collect()
}
