// Renders an agent's Markdown from its tokens. No HTML is ever parsed, and nothing is fetched until
// it is tapped.

import type { MarkedToken, Token, Tokens } from "marked";
import { type ComponentChild, h, type VNode } from "preact";
import { useMemo } from "preact/hooks";
import { sandboxPath } from "../api/http";
import { memoryLink } from "../memory/api";
import { Code } from "../ui/Code";
import { percentDecode } from "../ui/format";
import { Icon } from "../ui/Icon";
import { parseMarkdown } from "./parseMarkdown";

const MAX_DEPTH = 24;
const MAX_LANGUAGE_LENGTH = 20;
const MEMORY_SCHEME = "memory:";
const ENTITIES: Record<string, string> = {
  "&amp;": "&",
  "&lt;": "<",
  "&gt;": ">",
  "&quot;": '"',
  "&#39;": "'",
  "&nbsp;": "\u00a0",
};

/**
 * Matches a Markdown link to a vault form or a live browser, and captures its label and route. Only
 * the route is used, since the server may not know the address by which this device reaches it.
 */
const APP_LINK = /\[([^[\]\n]{0,500})\]\(https?:\/\/[^/\s]{1,300}\/(#\/(?:vault|live)\/[\w-]+)\)/;

/** Renders plain text, in which only links into the app become links. */
export function withAppLinks(text: string): ComponentChild[] {
  // The split gives plain text, a label and a route, over and over.
  const parts = text.split(APP_LINK);
  const children: ComponentChild[] = [];
  for (let index = 0; index < parts.length; index += 3) {
    const [plain, label, fragment] = parts.slice(index, index + 3);
    children.push(plain);
    if (fragment) children.push(<a href={fragment}>{label}</a>);
  }
  return children;
}

/** Returns the path in the sandbox that a link names, if it names one. */
function pathInSandbox(href: string): string | undefined {
  const withoutScheme = href.replace(/^(file:\/\/|sandbox:)/i, "");
  const withoutPosition = withoutScheme.replace(/(:\d+){1,2}$|#.*/, "");
  const hasSchemeOrHost = /^([^/]*:|\/\/)/.test(withoutPosition);
  if (!withoutPosition || hasSchemeOrHost) return undefined;
  return percentDecode(withoutPosition);
}

interface LinkProps {
  href: string;
  sandbox?: string;
  children: ComponentChild;
}

/**
 * Links to a web or mail address, to a file in the sandbox, or, if there is no sandbox, to a file
 * in the memory. A link with any other scheme is shown as text.
 */
function Link({ href, sandbox, children }: LinkProps): VNode {
  const appRoute = APP_LINK.exec(`[](${href})`)?.[2];
  if (appRoute) return <a href={appRoute}>{children}</a>;

  if (/^(https?:\/\/|mailto:)/i.test(href)) {
    return (
      <a href={href} title={href} target="_blank" rel="noopener noreferrer">
        {children}
      </a>
    );
  }

  if (!sandbox) {
    if (!href.startsWith(MEMORY_SCHEME)) return <>{children}</>;
    const path = percentDecode(href.slice(MEMORY_SCHEME.length));
    return <a {...memoryLink(path)}>{children}</a>;
  }

  const path = pathInSandbox(href);
  if (path === undefined) return <>{children}</>;
  const query = new URLSearchParams({ path: path.replace(/^~\//, "") });
  return (
    <a class="path" href={`${sandboxPath(sandbox)}/file?${query.toString()}`} target="_blank">
      <Icon name="file" />
      {children}
    </a>
  );
}

type RenderChildren = (parent: { tokens?: Token[] }) => ComponentChild[];

function renderList(list: Tokens.List, renderChildren: RenderChildren): VNode {
  const items = list.items.map((item) => (
    <li>
      {item.task && (item.checked ? "☑ " : "☐ ")}
      {renderChildren(item)}
    </li>
  ));
  return list.ordered ? <ol start={Number(list.start)}>{items}</ol> : <ul>{items}</ul>;
}

function renderTable(table: Tokens.Table, renderChildren: RenderChildren): VNode {
  const renderCell = (cell: Tokens.TableCell): VNode => {
    const Cell = cell.header ? "th" : "td";
    return <Cell class={cell.align ?? undefined}>{renderChildren(cell)}</Cell>;
  };
  return (
    <div class="table" tabIndex={0}>
      <table>
        <thead>
          <tr>{table.header.map(renderCell)}</tr>
        </thead>
        <tbody>
          {table.rows.map((row) => (
            <tr>{row.map(renderCell)}</tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function decodeEntities(text: string): string {
  return text.replace(/&#?\w+;/g, (entity) => ENTITIES[entity] ?? entity);
}

function renderToken(
  token: MarkedToken,
  sandbox: string | undefined,
  renderChildren: RenderChildren,
): ComponentChild {
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "paragraph":
      return <p>{renderChildren(token)}</p>;
    case "heading":
      return (
        <p class={`heading heading-${token.depth}`} role="heading" aria-level={2}>
          {renderChildren(token)}
        </p>
      );
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return h(token.type, null, renderChildren(token));
    case "br":
    case "hr":
      return h(token.type, null);
    case "code": {
      const language = token.lang?.split(/\s/)[0];
      return <Code text={token.text} language={language?.slice(0, MAX_LANGUAGE_LENGTH)} />;
    }
    case "codespan":
      return <code>{token.text}</code>;
    case "list":
      return renderList(token, renderChildren);
    case "table":
      return renderTable(token, renderChildren);
    case "link":
      return (
        <Link href={token.href} sandbox={sandbox}>
          {renderChildren(token)}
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
      return token.tokens ? renderChildren(token) : decodeEntities(token.text);
    default: {
      // HTML is shown as its source.
      const isBlock = "block" in token && token.block;
      return isBlock ? <p class="verbatim">{token.raw.trimEnd()}</p> : token.raw;
    }
  }
}

function renderTokens(
  tokens: Token[],
  sandbox: string | undefined,
  depth: number,
): ComponentChild[] {
  if (depth > MAX_DEPTH) throw new RangeError("nested too deeply");
  const renderChildren: RenderChildren = (parent) =>
    renderTokens(parent.tokens ?? [], sandbox, depth + 1);
  return (tokens as MarkedToken[]).map((token) => renderToken(token, sandbox, renderChildren));
}

/** Renders Markdown. A text that is past the limits on parsing or nesting is shown as it is. */
export function Markdown({ text, sandbox }: { text: string; sandbox?: string }): VNode {
  return useMemo(() => {
    try {
      return <div class="markdown">{renderTokens(parseMarkdown(text), sandbox, 0)}</div>;
    } catch {
      return <p class="verbatim">{text}</p>;
    }
  }, [text, sandbox]);
}
