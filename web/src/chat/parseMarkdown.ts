// Markdown's tokens, within limits: some short texts would take minutes, or all memory, to parse.

import { Lexer, type Token, Tokenizer, type Tokens } from "marked";

const MAX_LENGTH = 100_000;
const MAX_LINE = 10_000;
const MAX_MARKS = 1500;
const MAX_CELLS = 10_000;
const MAX_MS = 1000;

function within(count: number, limit: number): void {
  if (count > limit) throw new RangeError("it is too tangled to parse");
}

/** Every block and every piece of a line starts with a try at one of the first two. */
class BoundedTokenizer extends Tokenizer {
  private readonly started = performance.now();
  private cells = 0;

  override space(source: string): Tokens.Space | undefined {
    within(performance.now() - this.started, MAX_MS);
    return super.space(source);
  }

  override escape(source: string): Tokens.Escape | undefined {
    within(performance.now() - this.started, MAX_MS);
    return super.escape(source);
  }

  /** Short rows are filled up to the heading's width. */
  override table(source: string): Tokens.Table | undefined {
    const [, , rule, rows = ""] = this.rules.block.table.exec(source) ?? [];
    if (rule) within((this.cells += rule.split("|").length * rows.split("\n").length), MAX_CELLS);
    return super.table(source);
  }
}

class BoundedLexer extends Lexer {
  override inlineTokens(source: string, tokens?: Token[]): Token[] {
    within(source.match(/[*_[~`<]/g)?.length ?? 0, MAX_MARKS);
    return super.inlineTokens(source, tokens);
  }
}

/** Throws past a limit. */
export function parse(text: string): Token[] {
  within(text.length, MAX_LENGTH);
  text.split("\n").forEach((line) => within(line.length, MAX_LINE));
  return new BoundedLexer({ gfm: true, breaks: true, tokenizer: new BoundedTokenizer() }).lex(text);
}
