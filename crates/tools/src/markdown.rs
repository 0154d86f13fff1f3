//! Converts HTML to Markdown. Pure.
//!
//! No tree is built, so the time and the output grow only as the page does, however that nests.

use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use url::Url;

/// Elements that are left out, with all that they hold.
const SKIPPED: [&str; 8] = [
    "script", "style", "template", "svg", "iframe", "select", "noscript", "object",
];
const BLOCKS: [&str; 16] = [
    "p", "div", "section", "article", "main", "header", "footer", "nav", "aside", "form", "figure",
    "table", "dl", "dt", "dd", "title",
];
/// Elements that need no end tag. They are never skipped, since their end cannot be found.
const WITHOUT_END_TAG: [&str; 13] = [
    "br", "hr", "img", "input", "link", "meta", "wbr", "p", "li", "td", "tr", "body", "html",
];
const LINK_SCHEMES: [&str; 3] = ["http", "https", "mailto"];

/// The most levels of lists or quotes that are shown.
const MAX_INDENT: usize = 8;
const MAX_URL: usize = 2000;
const MAX_OUTPUT: usize = 16 << 20;

// How many line ends come before a new line, and before a new paragraph.
const LINE: usize = 1;
const PARAGRAPH: usize = 2;

/// Converts a page. Its links are made absolute against `base`.
pub fn of_html(html: &str, base: Option<&Url>) -> String {
    let mut emitter = DefaultEmitter::<()>::default();
    emitter.naively_switch_states(true);
    let mut writer = Writer {
        base,
        ..Writer::default()
    };

    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match token {
            Token::StartTag(tag) => writer.start_tag(&tag),
            Token::EndTag(tag) => writer.end_tag(&String::from_utf8_lossy(&tag.name)),
            Token::String(text) => writer.text(&String::from_utf8_lossy(&text)),
            _ => {}
        }
        if writer.output.len() > MAX_OUTPUT {
            return writer.output + "\n\n[The rest of the page is left out.]";
        }
    }
    writer.output
}

/// Line ends, spaces and opening marks are held back until some text follows, so that an empty
/// element leaves nothing.
#[derive(Default)]
struct Writer<'a> {
    base: Option<&'a Url>,
    output: String,
    pending_line_ends: usize,
    has_pending_space: bool,
    /// Marks such as `**` or `- `, which go between the line ends and the next text.
    pending_marks: String,
    skipped: Option<Skipped>,
    /// The open lists, outermost first.
    lists: Vec<List>,
    quote_depth: usize,
    is_in_pre: bool,
    /// The target of the open link.
    link: Option<String>,
    row: Row,
}

/// An element that is being left out.
struct Skipped {
    name: String,
    /// How many elements of that name are open.
    depth: usize,
}

enum List {
    Bulleted,
    Numbered { next: usize },
}

/// The current row of a table.
#[derive(Default)]
struct Row {
    cells: usize,
    is_heading: bool,
    is_in_cell: bool,
}

impl Writer<'_> {
    fn start_tag(&mut self, tag: &StartTag<()>) {
        let name = String::from_utf8_lossy(&tag.name);
        let name: &str = &name;
        if let Some(skipped) = &mut self.skipped {
            if skipped.name == name && !tag.self_closing {
                skipped.depth += 1;
            }
            return;
        }
        if is_skipped(name, tag) {
            self.skipped = Some(Skipped {
                name: name.to_owned(),
                depth: 1,
            });
            return;
        }
        if let Some(level) = heading_level(name) {
            self.separate(PARAGRAPH);
            self.pending_marks = "#".repeat(level) + " ";
            return;
        }

        match name {
            "br" if self.is_in_pre => self.write("\n"),
            "br" => self.separate(LINE),
            "hr" => {
                self.separate(PARAGRAPH);
                self.write("---");
                self.separate(PARAGRAPH);
            }
            "ul" => self.lists.push(List::Bulleted),
            "ol" => self.lists.push(List::Numbered { next: 1 }),
            "li" => self.start_list_item(),
            "blockquote" => {
                self.quote_depth += 1;
                self.separate(PARAGRAPH);
            }
            "pre" => {
                self.separate(PARAGRAPH);
                self.write("```\n");
                self.is_in_pre = true;
            }
            "tr" => {
                self.row = Row::default();
                self.separate(LINE);
            }
            "td" | "th" => self.start_cell(name),
            _ if self.is_in_pre => {}
            "b" | "strong" => self.pending_marks += "**",
            "i" | "em" => self.pending_marks += "_",
            "code" => self.pending_marks += "`",
            "a" if self.link.is_none() => self.start_link(tag),
            "img" => self.write_image(tag),
            // A block right after a bullet stays on the bullet's line.
            _ if BLOCKS.contains(&name) && self.pending_marks.is_empty() => {
                self.separate(PARAGRAPH)
            }
            _ => {}
        }
    }

    fn end_tag(&mut self, name: &str) {
        if let Some(skipped) = &mut self.skipped {
            if skipped.name == name {
                skipped.depth -= 1;
            }
            if skipped.depth == 0 {
                self.skipped = None;
            }
            return;
        }

        match name {
            "pre" if self.is_in_pre => {
                self.is_in_pre = false;
                self.separate(LINE);
                self.write("```");
                self.separate(PARAGRAPH);
            }
            _ if self.is_in_pre => {}
            "b" | "strong" => self.close_mark("**", "**"),
            "i" | "em" => self.close_mark("_", "_"),
            "code" => self.close_mark("`", "`"),
            "a" => self.end_link(),
            "ul" | "ol" => {
                self.lists.pop();
                let is_nested = !self.lists.is_empty();
                self.separate(if is_nested { LINE } else { PARAGRAPH });
            }
            "blockquote" => {
                self.quote_depth = self.quote_depth.saturating_sub(1);
                self.separate(PARAGRAPH);
            }
            "tr" if self.row.cells > 0 => self.end_row(),
            "table" => {
                self.row.is_in_cell = false;
                self.separate(PARAGRAPH);
            }
            _ if heading_level(name).is_some() => {
                self.pending_marks.clear();
                self.separate(PARAGRAPH);
            }
            _ if BLOCKS.contains(&name) => self.separate(PARAGRAPH),
            _ => {}
        }
    }

    /// Writes a page's text. Outside `<pre>`, each run of white space becomes one space.
    fn text(&mut self, text: &str) {
        if self.skipped.is_some() {
            return;
        }
        if self.is_in_pre {
            self.write(text);
            return;
        }
        for (index, word) in text.split(char::is_whitespace).enumerate() {
            if index > 0 {
                self.has_pending_space = true;
            }
            if !word.is_empty() {
                self.write(word);
            }
        }
    }

    /// Asks for line ends before the next text. A table's cell is one line, and gets a space.
    fn separate(&mut self, line_ends: usize) {
        if self.row.is_in_cell {
            self.has_pending_space = true;
        } else {
            self.pending_line_ends = self.pending_line_ends.max(line_ends);
        }
    }

    /// Writes all that is pending, and then `text` as it is.
    fn write(&mut self, text: &str) {
        if !self.output.is_empty() {
            if self.pending_line_ends > 0 {
                self.output += &"\n".repeat(self.pending_line_ends);
                self.output += &"> ".repeat(self.quote_depth.min(MAX_INDENT));
            } else if self.has_pending_space {
                self.output.push(' ');
            }
        }
        self.output += &self.pending_marks;
        self.output += text;

        self.pending_line_ends = 0;
        self.has_pending_space = false;
        self.pending_marks.clear();
    }

    /// Writes a closing mark, or takes back the opening one if no text has come between them.
    fn close_mark(&mut self, opening: &str, closing: &str) {
        match self.pending_marks.strip_suffix(opening) {
            Some(earlier_marks) => self.pending_marks.truncate(earlier_marks.len()),
            None => self.output += closing,
        }
    }

    fn start_list_item(&mut self) {
        let indent = "  ".repeat(self.lists.len().clamp(1, MAX_INDENT) - 1);
        match self.lists.last_mut() {
            Some(List::Numbered { next }) => {
                self.pending_marks = format!("{indent}{next}. ");
                *next += 1;
            }
            Some(List::Bulleted) | None => self.pending_marks = format!("{indent}- "),
        }
        self.separate(LINE);
    }

    fn start_cell(&mut self, name: &str) {
        self.row.cells += 1;
        self.row.is_heading = name == "th";
        self.row.is_in_cell = true;

        self.has_pending_space = true;
        self.write("|");
        self.has_pending_space = true;
    }

    fn end_row(&mut self) {
        self.output += " |";
        if self.row.is_heading {
            self.output += &format!("\n{}|", "|---".repeat(self.row.cells));
        }
        self.row = Row::default();
    }

    fn start_link(&mut self, tag: &StartTag<()>) {
        if let Some(href) = attribute(tag, "href")
            && !href.starts_with('#')
            && let Some(target) = self.absolute_url(&href)
        {
            self.link = Some(target);
            self.pending_marks.push('[');
        }
    }

    fn end_link(&mut self) {
        if let Some(target) = self.link.take() {
            self.close_mark("[", &format!("]({target})"));
        }
    }

    /// An image without a description is left out.
    fn write_image(&mut self, tag: &StartTag<()>) {
        let (Some(alt), Some(source)) = (attribute(tag, "alt"), attribute(tag, "src")) else {
            return;
        };
        let description = alt.trim();
        if !description.is_empty() {
            let url = self.absolute_url(&source).unwrap_or_default();
            self.write(&format!("![{description}]({url})"));
        }
    }

    /// A reference as it can stand in a Markdown link, unless it is too long or not worth opening.
    fn absolute_url(&self, reference: &str) -> Option<String> {
        let parser = Url::options().base_url(self.base);
        let url = parser.parse(reference.trim()).ok()?;
        if !LINK_SCHEMES.contains(&url.scheme()) || url.as_str().len() > MAX_URL {
            return None;
        }
        Some(url.as_str().replace(')', "%29"))
    }
}

fn attribute(tag: &StartTag<()>, name: &str) -> Option<String> {
    let value = tag.attributes.get(name.as_bytes())?;
    Some(String::from_utf8_lossy(value).into_owned())
}

fn is_skipped(name: &str, tag: &StartTag<()>) -> bool {
    if tag.self_closing || WITHOUT_END_TAG.contains(&name) {
        return false;
    }
    SKIPPED.contains(&name) || attribute(tag, "hidden").is_some()
}

/// The level of `h1` to `h6`.
fn heading_level(name: &str) -> Option<usize> {
    match name.as_bytes() {
        [b'h', digit @ b'1'..=b'6'] => Some(usize::from(digit - b'0')),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_reads_as_markdown() {
        let html = "<script>a<b</script><h2>Tea &amp; <i>cake</i></h2>\
            <p>See <a href=../b>the\n menu</a>.<div hidden><div>no</div>no</div>\
            <ol><li><p>One</p><li>Two<ul><li><b>deep</b></ul></ol>\
            <pre><code>a  <b>b</b>\nc</code></pre>\
            <table><tr><th>A<th>B</tr><tr><td><p>1<td>2</tr></table>";
        let expected = "## Tea & _cake_\n\n\
            See [the menu](https://a.test/b).\n\
            1. One\n\n2. Two\n  - **deep**\n\n\
            ```\na  b\nc\n```\n\n\
            | A | B |\n|---|---|\n| 1 | 2 |";
        let base = Url::parse("https://a.test/x/y").unwrap();
        assert_eq!(of_html(html, Some(&base)), expected);
    }

    #[test]
    fn endless_nesting_takes_bounded_room() {
        let html = "<blockquote><ul><li>x".repeat(20_000);
        assert!(of_html(&html, None).len() < 2 * html.len());
    }
}
