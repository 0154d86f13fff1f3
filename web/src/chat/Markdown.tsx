// An agent's Markdown, drawn from its tokens. No HTML is ever parsed, and nothing is fetched until it is tapped.

import type { MarkedToken, Token, Tokens } from "marked";
import { type ComponentChild, type VNode, h } from "preact";
import { useMemo } from "preact/hooks";
import { boxPath } from "../api/http";
import { linkTo } from "../memory/api";
import { decoded } from "../ui/format";
import { Icon } from "../ui/Icon";
import { Code } from "../ui/Code";
import { parse } from "./parseMarkdown";

const MAX_DEPTH = 24;
const ENTITIES: Record<string, string> = {
  "&amp;": "&",
  "&lt;": "<",
  "&gt;": ">",
  "&quot;": '"',
  "&#39;": "'",
  "&nbsp;": "\u00a0",
};

/** The server's own links stay in the app, since it may not know the address by which this device reaches it. */
const OWN_LINK = /\[([^[\]\n]{0,500})\]\(https?:\/\/[^/\s]{1,300}\/(#\/(?:vault|live)\/[\w-]+)\)/;

/** Plain text, but for those links. */
export function withOwnLinks(text: string): ComponentChild[] {
  return text
    .split(OWN_LINK)
    .map((part, at, all) =>
      at % 3 === 0 ? part : at % 3 === 1 ? <a href={all[at + 1]}>{part}</a> : null,
    );
}

/** Web and mail addresses, and paths in the sandbox, or with none in the memory. Any other scheme is no link. */
function Link({
  href,
  sandbox,
  children,
}: {
  href: string;
  sandbox?: string;
  children: ComponentChild;
}): VNode {
  const own = OWN_LINK.exec(`[](${href})`)?.[2];
  if (own) return <a href={own}>{children}</a>;
  if (/^(https?:\/\/|mailto:)/i.test(href)) {
    return (
      <a href={href} title={href} target="_blank" rel="noopener noreferrer">
        {children}
      </a>
    );
  }
  if (!sandbox)
    return href.startsWith("memory:") ? (
      <a {...linkTo(decoded(href.slice(7)))}>{children}</a>
    ) : (
      <>{children}</>
    );
  const path = href.replace(/^(file:\/\/|sandbox:)/i, "").replace(/(:\d+){1,2}$|#.*/, "");
  if (!path || /^([^/]*:|\/\/)/.test(path)) return <>{children}</>;
  const query = new URLSearchParams({ path: decoded(path).replace(/^~\//, "") });
  return (
    <a class="path" href={`${boxPath(sandbox)}/file?${query.toString()}`} target="_blank">
      <Icon name="file" />
      {children}
    </a>
  );
}

function draw(tokens: Token[], sandbox: string | undefined, depth: number): ComponentChild[] {
  if (depth > MAX_DEPTH) throw new RangeError("nested too deeply");
  const inner = (token: { tokens?: Token[] }): ComponentChild[] =>
    draw(token.tokens ?? [], sandbox, depth + 1);
  const cell = (one: Tokens.TableCell): VNode =>
    h(one.header ? "th" : "td", { class: one.align }, inner(one)) as VNode;
  return (tokens as MarkedToken[]).map((token) => {
    switch (token.type) {
      case "space":
      case "def":
        return null;
      case "paragraph":
        return <p>{inner(token)}</p>;
      case "heading":
        return (
          <p class={`heading heading-${token.depth}`} role="heading" aria-level={2}>
            {inner(token)}
          </p>
        );
      case "strong":
      case "em":
      case "del":
      case "blockquote":
        return h(token.type, null, inner(token));
      case "br":
      case "hr":
        return h(token.type, null);
      case "code":
        return <Code text={token.text} language={token.lang?.split(/\s/)[0]?.slice(0, 20)} />;
      case "codespan":
        return <code>{token.text}</code>;
      case "list": {
        const items = token.items.map((item) => (
          <li>
            {item.task && (item.checked ? "☑ " : "☐ ")}
            {inner(item)}
          </li>
        ));
        return token.ordered ? <ol start={Number(token.start)}>{items}</ol> : <ul>{items}</ul>;
      }
      case "table":
        return (
          <div class="table" tabIndex={0}>
            <table>
              <thead>
                <tr>{token.header.map(cell)}</tr>
              </thead>
              <tbody>
                {token.rows.map((row) => (
                  <tr>{row.map(cell)}</tr>
                ))}
              </tbody>
            </table>
          </div>
        );
      case "link":
        return (
          <Link href={token.href} sandbox={sandbox}>
            {inner(token)}
          </Link>
        );
      case "image":
        return (
          <Link href={token.href} sandbox={sandbox}>
            {token.text || token.href}
          </Link>
        );
      case "escape":
        return token.text;
      case "text":
        return token.tokens
          ? inner(token)
          : token.text.replace(/&#?\w+;/g, (entity) => ENTITIES[entity] ?? entity);
      default:
        return "block" in token && token.block ? (
          <p class="verbatim">{token.raw.trimEnd()}</p>
        ) : (
          token.raw
        );
    }
  });
}

export function Markdown({ text, sandbox }: { text: string; sandbox?: string }): VNode {
  return useMemo(() => {
    try {
      return <div class="markdown">{draw(parse(text), sandbox, 0)}</div>;
    } catch {
      return <p class="verbatim">{text}</p>;
    }
  }, [text, sandbox]);
}
