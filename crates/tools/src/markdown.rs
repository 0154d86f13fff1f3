//! HTML as Markdown. Pure. It builds no tree, so its time and its output grow only as the page does, however that nests.

use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use url::Url;

const UNSEEN: [&str; 8] = [
    "script", "style", "template", "svg", "iframe", "select", "noscript", "object",
];
const BLOCKS: [&str; 16] = [
    "p", "div", "section", "article", "main", "header", "footer", "nav", "aside", "form", "figure",
    "table", "dl", "dt", "dd", "title",
];
const VOID: [&str; 7] = ["br", "hr", "img", "input", "link", "meta", "wbr"];
const MAX_INDENT: usize = 8;
const MAX_URL: usize = 2000;
const MAX_OUTPUT: usize = 16 << 20;

#[derive(Default)]
struct Writer<'a> {
    base: Option<&'a Url>,
    out: String,
    /// Line ends that are owed before the next text, and marks that go between those and the text.
    breaks: usize,
    marks: String,
    wants_space: bool,
    /// The element that is being left out, and how many of its name are open.
    skipping: Option<(String, usize)>,
    /// For each open list, its next number if it has numbers.
    lists: Vec<Option<usize>>,
    quotes: usize,
    is_verbatim: bool,
    link: Option<String>,
    cells: usize,
    is_heading_row: bool,
    in_cell: bool,
}

impl Writer<'_> {
    fn part(&mut self, lines: usize) {
        if self.in_cell {
            self.wants_space = true
        } else {
            self.breaks = self.breaks.max(lines)
        }
    }

    fn write(&mut self, text: &str) {
        if self.breaks > 0 && !self.out.is_empty() {
            self.out += &("\n".repeat(self.breaks) + &"> ".repeat(self.quotes.min(MAX_INDENT)));
        } else if self.wants_space && !self.out.is_empty() {
            self.out.push(' ');
        }
        (self.breaks, self.wants_space) = (0, false);
        self.out += &std::mem::take(&mut self.marks);
        self.out += text;
    }

    fn text(&mut self, text: &str) {
        if self.is_verbatim {
            return self.write(text);
        }
        for (place, word) in text
            .split(|letter: char| letter.is_whitespace())
            .enumerate()
        {
            self.wants_space |= place > 0;
            if !word.is_empty() {
                self.write(word);
            }
        }
    }

    /// A pair with nothing in it leaves nothing.
    fn close(&mut self, opening: &str, closing: &str) {
        match self.marks.strip_suffix(opening) {
            Some(rest) => self.marks.truncate(rest.len()),
            None => self.out += closing,
        }
    }

    fn address(&self, given: &str) -> Option<String> {
        let url = Url::options()
            .base_url(self.base)
            .parse(given.trim())
            .ok()?;
        (["http", "https", "mailto"].contains(&url.scheme()) && url.as_str().len() <= MAX_URL)
            .then(|| url.as_str().replace(')', "%29"))
    }

    fn start(&mut self, name: &str, tag: &StartTag<()>) {
        let get = |key: &str| {
            tag.attributes
                .get(key.as_bytes())
                .map(|value| String::from_utf8_lossy(value).into_owned())
        };
        // These need no end tag, so their end cannot be found.
        let has_end = !VOID.contains(&name)
            && !tag.self_closing
            && !["p", "li", "td", "tr", "body", "html"].contains(&name);
        if has_end && (UNSEEN.contains(&name) || get("hidden").is_some()) {
            return self.skipping = Some((name.into(), 1));
        }
        match (name, name.as_bytes()) {
            (_, [b'h', level @ b'1'..=b'6']) => {
                self.part(2);
                self.marks = "#".repeat((level - b'0').into()) + " ";
            }
            ("br", _) if self.is_verbatim => self.write("\n"),
            ("br", _) => self.part(1),
            ("hr", _) => {
                self.part(2);
                self.write("---");
                self.part(2);
            }
            ("ul" | "ol", _) => self.lists.push((name == "ol").then_some(1)),
            ("li", _) => {
                let number = self
                    .lists
                    .last_mut()
                    .and_then(Option::as_mut)
                    .map(|next| std::mem::replace(next, *next + 1));
                self.marks = "  ".repeat(self.lists.len().clamp(1, MAX_INDENT) - 1)
                    + &number.map_or("- ".into(), |number| format!("{number}. "));
                self.part(1);
            }
            ("blockquote", _) => {
                self.quotes += 1;
                self.part(2);
            }
            ("pre", _) => {
                self.part(2);
                self.write("```\n");
                self.is_verbatim = true;
            }
            ("tr", _) => {
                (self.in_cell, self.cells, self.is_heading_row, self.breaks) =
                    (false, 0, false, self.breaks.max(1))
            }
            ("td" | "th", _) => {
                (
                    self.in_cell,
                    self.cells,
                    self.is_heading_row,
                    self.wants_space,
                ) = (true, self.cells + 1, name == "th", true);
                self.write("|");
                self.wants_space = true;
            }
            _ if self.is_verbatim => {}
            ("b" | "strong", _) => self.marks += "**",
            ("i" | "em", _) => self.marks += "_",
            ("code", _) => self.marks += "`",
            ("a", _) if self.link.is_none() => {
                self.link = get("href")
                    .filter(|to| !to.starts_with('#'))
                    .and_then(|to| self.address(&to));
                self.marks.extend(self.link.is_some().then_some('['));
            }
            ("img", _) => {
                if let Some((words, from)) = get("alt")
                    .filter(|words| !words.trim().is_empty())
                    .zip(get("src"))
                {
                    self.write(&format!(
                        "![{}]({})",
                        words.trim(),
                        self.address(&from).unwrap_or_default()
                    ));
                }
            }
            _ if BLOCKS.contains(&name) && self.marks.is_empty() => self.part(2),
            _ => {}
        }
    }

    fn end(&mut self, name: &str) {
        match name {
            "pre" if self.is_verbatim => {
                self.is_verbatim = false;
                self.part(1);
                self.write("```");
                self.part(2);
            }
            _ if self.is_verbatim => {}
            "b" | "strong" => self.close("**", "**"),
            "i" | "em" => self.close("_", "_"),
            "code" => self.close("`", "`"),
            "a" => self
                .link
                .take()
                .into_iter()
                .for_each(|to| self.close("[", &format!("]({to})"))),
            "ul" | "ol" => {
                self.lists.pop();
                self.part(if self.lists.is_empty() { 2 } else { 1 });
            }
            "blockquote" => {
                self.quotes = self.quotes.saturating_sub(1);
                self.part(2);
            }
            "tr" if self.cells > 0 => {
                self.out += " |";
                self.out.extend(
                    self.is_heading_row
                        .then(|| format!("\n{}|", "|---".repeat(self.cells))),
                );
                (self.cells, self.in_cell) = (0, false);
            }
            "table" => {
                self.in_cell = false;
                self.part(2);
            }
            "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => {
                self.marks.clear();
                self.part(2);
            }
            _ if BLOCKS.contains(&name) => self.part(2),
            _ => {}
        }
    }
}

/// Links are made absolute against `base`.
pub fn of_html(html: &str, base: Option<&Url>) -> String {
    let (mut emitter, mut writer) = (
        DefaultEmitter::<()>::default(),
        Writer {
            base,
            ..Writer::default()
        },
    );
    emitter.naively_switch_states(true);
    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match (token, &mut writer.skipping) {
            (Token::StartTag(tag), Some((name, open)))
                if tag.name[..] == *name.as_bytes() && !tag.self_closing =>
            {
                *open += 1
            }
            (Token::EndTag(tag), Some((name, open))) if tag.name[..] == *name.as_bytes() => {
                *open -= 1
            }
            (Token::StartTag(tag), None) => writer.start(&String::from_utf8_lossy(&tag.name), &tag),
            (Token::EndTag(tag), None) => writer.end(&String::from_utf8_lossy(&tag.name)),
            (Token::String(text), None) => writer.text(&String::from_utf8_lossy(&text)),
            _ => {}
        }
        writer.skipping.take_if(|(_, open)| *open == 0);
        if writer.out.len() > MAX_OUTPUT {
            return writer.out + "\n\n[The rest of the page is left out.]";
        }
    }
    writer.out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_reads_as_markdown() {
        let html = "<script>a<b</script><h2>Tea &amp; <i>cake</i></h2><p>See <a href=../b>the\n menu</a>.<div hidden><div>no</div>no</div>\
            <ol><li><p>One</p><li>Two<ul><li><b>deep</b></ul></ol><pre><code>a  <b>b</b>\nc</code></pre>\
            <table><tr><th>A<th>B</tr><tr><td><p>1<td>2</tr></table>";
        assert_eq!(
            of_html(html, Some(&"https://a.test/x/y".parse().unwrap())),
            "## Tea & _cake_\n\nSee [the menu](https://a.test/b).\n1. One\n\n2. Two\n  - **deep**\n\n```\na  b\nc\n```\n\n| A | B |\n|---|---|\n| 1 | 2 |"
        );
    }

    #[test]
    fn endless_nesting_takes_bounded_room() {
        let html = "<blockquote><ul><li>x".repeat(20_000);
        assert!(of_html(&html, None).len() < 2 * html.len());
    }
}
