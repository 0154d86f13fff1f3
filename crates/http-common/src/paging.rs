//! Splits a list into pages, as E2B's routes do: by `limit`, `nextToken` and `X-Next-Token`.
//!
//! Each item comes with a unique sort key, and a token is the key of the last item of a page. So
//! deleting an item between two pages makes no other item go missing.

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::{Error, Result};

const NEXT_TOKEN_HEADER: &str = "x-next-token";

/// The query parameters that choose a page.
#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items to return. By default all are returned.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page, which is present while more items remain.
    next_token: Option<String>,
}

/// A response with one page: the `X-Next-Token` header if more items remain, and the items.
pub type Page<T> = (Option<[(&'static str, String); 1]>, Json<Vec<T>>);

/// The sort key of an item in a list that is ordered by time.
pub fn by_time(millis: i64, id: &str) -> String {
    format!("{millis:015}-{id}")
}

impl Paging {
    /// Returns the requested page, with the smallest sort key first.
    pub fn ascending<T>(&self, items: impl IntoIterator<Item = (String, T)>) -> Result<Page<T>> {
        self.page(items, false)
    }

    /// Returns the requested page, with the largest sort key first.
    pub fn descending<T>(&self, items: impl IntoIterator<Item = (String, T)>) -> Result<Page<T>> {
        self.page(items, true)
    }

    /// Returns the requested page of `items`, each of which is a sort key and a value.
    pub fn page<T>(
        &self,
        items: impl IntoIterator<Item = (String, T)>,
        descending: bool,
    ) -> Result<Page<T>> {
        let limit = self.limit.unwrap_or(usize::MAX);
        if limit == 0 {
            return Err(Error::invalid("`limit` must be 1 or more"));
        }
        let compare = |a: &String, b: &String| if descending { b.cmp(a) } else { a.cmp(b) };

        let mut remaining: Vec<(String, T)> = items.into_iter().collect();
        if let Some(token) = &self.next_token
            && !token.is_empty()
        {
            remaining.retain(|(key, _)| compare(key, token).is_gt());
        }
        remaining.sort_by(|(a, _), (b, _)| compare(a, b));

        let mut header = None;
        if remaining.len() > limit {
            remaining.truncate(limit);
            let (last_key, _) = &remaining[limit - 1];
            header = Some([(NEXT_TOKEN_HEADER, last_key.clone())]);
        }
        let values = remaining.into_iter().map(|(_, value)| value).collect();
        Ok((header, Json(values)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paging(limit: usize, next_token: Option<&str>) -> Paging {
        Paging {
            limit: Some(limit),
            next_token: next_token.map(String::from),
        }
    }

    fn keyed(letters: &str) -> Vec<(String, char)> {
        let with_key = |letter: char| (letter.to_string(), letter);
        letters.chars().map(with_key).collect()
    }

    #[test]
    fn a_page_that_is_not_the_last_has_a_token() {
        let (header, Json(items)) = paging(2, None).ascending(keyed("cab")).unwrap();
        assert_eq!(items, ['a', 'b']);
        assert_eq!(header, Some([(NEXT_TOKEN_HEADER, "b".to_owned())]));
    }

    #[test]
    fn a_token_still_works_after_its_item_is_deleted() {
        let (header, Json(items)) = paging(2, Some("c")).descending(keyed("abd")).unwrap();
        assert_eq!(items, ['b', 'a']);
        assert_eq!(header, None);
    }

    #[test]
    fn a_limit_of_zero_is_refused() {
        assert!(paging(0, None).ascending(keyed("a")).is_err());
    }
}
