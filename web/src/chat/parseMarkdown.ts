// Parses Markdown within limits. Without them, some short texts would take minutes, or all memory.

import { Lexer, type Token, Tokenizer, type Tokens } from "marked";

const MAX_LENGTH = 100_000;
const MAX_LINE_LENGTH = 10_000;
const MAX_INLINE_MARKERS = 1500;
const MAX_TABLE_CELLS = 10_000;
const TIMEOUT_MS = 1000;

function checkLimit(count: number, limit: number): void {
  if (count > limit) throw new RangeError("it is too tangled to parse");
}

/** Checks the time in `space` and `escape`, which are tried before every block and every span. */
class BoundedTokenizer extends Tokenizer {
  private readonly startedAt = performance.now();
  private tableCells = 0;

  override space(source: string): Tokens.Space | undefined {
    checkLimit(performance.now() - this.startedAt, TIMEOUT_MS);
    return super.space(source);
  }

  override escape(source: string): Tokens.Escape | undefined {
    checkLimit(performance.now() - this.startedAt, TIMEOUT_MS);
    return super.escape(source);
  }

  override table(source: string): Tokens.Table | undefined {
    const [, , delimiterRow, body = ""] = this.rules.block.table.exec(source) ?? [];
    if (delimiterRow) {
      // Short rows are padded to the heading's width, so a short text can make many cells.
      const columns = delimiterRow.split("|").length;
      const rows = body.split("\n").length;
      this.tableCells += columns * rows;
      checkLimit(this.tableCells, MAX_TABLE_CELLS);
    }
    return super.table(source);
  }
}

class BoundedLexer extends Lexer {
  override inlineTokens(source: string, tokens?: Token[]): Token[] {
    const markers = source.match(/[*_[~`<]/g) ?? [];
    checkLimit(markers.length, MAX_INLINE_MARKERS);
    return super.inlineTokens(source, tokens);
  }
}

/** Returns a text's tokens. Throws a `RangeError` if the text is past a limit. */
export function parseMarkdown(text: string): Token[] {
  checkLimit(text.length, MAX_LENGTH);
  for (const line of text.split("\n")) checkLimit(line.length, MAX_LINE_LENGTH);

  const lexer = new BoundedLexer({ gfm: true, breaks: true, tokenizer: new BoundedTokenizer() });
  return lexer.lex(text);
}
