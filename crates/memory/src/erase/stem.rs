//! Porter's stemmer, as SQLite's `porter` tokenizer applies it, so that forgetting finds the words
//! that search finds.

/// SQLite leaves shorter and longer words as they are.
const STEMMED_LENGTHS: std::ops::RangeInclusive<usize> = 3..=64;

// In each table, an ending comes before any shorter one that it ends with.
const DOUBLE_ENDINGS: &[(&str, &str)] = &[
    ("ational", "ate"),
    ("tional", "tion"),
    ("enci", "ence"),
    ("anci", "ance"),
    ("izer", "ize"),
    ("logi", "log"),
    ("bli", "ble"),
    ("alli", "al"),
    ("entli", "ent"),
    ("eli", "e"),
    ("ousli", "ous"),
    ("ization", "ize"),
    ("ation", "ate"),
    ("ator", "ate"),
    ("alism", "al"),
    ("iveness", "ive"),
    ("fulness", "ful"),
    ("ousness", "ous"),
    ("aliti", "al"),
    ("iviti", "ive"),
    ("biliti", "ble"),
];
const DERIVED_ENDINGS: &[(&str, &str)] = &[
    ("icate", "ic"),
    ("ative", ""),
    ("alize", "al"),
    ("iciti", "ic"),
    ("ical", "ic"),
    ("ful", ""),
    ("ness", ""),
];
const LAST_ENDINGS: &[&str] = &[
    "al", "ance", "ence", "er", "ic", "able", "ible", "ant", "ement", "ment", "ent", "ion", "ou",
    "ism", "ate", "iti", "ous", "ive", "ize",
];

/// Whether each letter is a vowel. A `y` is one after a consonant.
fn vowels(word: &[u8]) -> impl Iterator<Item = bool> {
    let mut follows_consonant = false;
    word.iter().map(move |letter| {
        let is_vowel = b"aeiou".contains(letter) || (*letter == b'y' && follows_consonant);
        follows_consonant = !is_vowel;
        is_vowel
    })
}

fn has_vowel(word: &[u8]) -> bool {
    vowels(word).any(|is_vowel| is_vowel)
}

/// Porter's measure of a word: how many times a consonant follows a vowel.
fn measure(word: &[u8]) -> usize {
    vowels(word)
        .zip(vowels(word).skip(1))
        .filter(|&pair| pair == (true, false))
        .count()
}

/// Whether a word ends as `hop` does: a consonant, a vowel, and a consonant but `w`, `x` or `y`.
fn ends_short(word: &[u8]) -> bool {
    let pattern: Vec<bool> = vowels(word).collect();
    pattern.ends_with(&[false, true, false]) && !matches!(word.last(), Some(b'w' | b'x' | b'y'))
}

/// What stands before `ending`, if the word has that ending and is longer than it.
fn before<'a>(word: &'a [u8], ending: &str) -> Option<&'a [u8]> {
    word.strip_suffix(ending.as_bytes())
        .filter(|rest| !rest.is_empty())
}

fn remove_plural(word: &mut Vec<u8>) {
    if before(word, "sses").is_some() || before(word, "ies").is_some() {
        word.truncate(word.len() - 2);
    } else if word.ends_with(b"s") && !word.ends_with(b"ss") {
        word.pop();
    }
}

fn remove_participle(word: &mut Vec<u8>) {
    if let Some(rest) = before(word, "eed") {
        if measure(rest) > 0 {
            word.pop();
        }
        return;
    }
    let length = match before(word, "ed").or(before(word, "ing")) {
        Some(rest) if has_vowel(rest) => rest.len(),
        _ => return,
    };
    word.truncate(length);

    if ends_in_doubled_consonant(word) {
        word.pop();
    } else if has_lost_an_e(word) {
        word.push(b'e');
    }
}

/// Whether a word ends as `hopp` from `hopping` does. A double `l`, `s` or `z` does not count.
fn ends_in_doubled_consonant(word: &[u8]) -> bool {
    matches!(word, [.., first, second] if first == second && !b"aeioulsz".contains(second))
}

/// Whether a word ends as `conflat` from `conflated` does, or as `fil` from `filing`.
fn has_lost_an_e(word: &[u8]) -> bool {
    let mut endings = ["at", "bl", "iz"].into_iter();
    endings.any(|ending| before(word, ending).is_some()) || (measure(word) == 1 && ends_short(word))
}

fn turn_y_into_i(word: &mut Vec<u8>) {
    if before(word, "y").is_some_and(has_vowel) {
        word.pop();
        word.push(b'i');
    }
}

fn replace_ending(word: &mut Vec<u8>, endings: &[(&str, &str)]) {
    let Some((ending, replacement)) = endings
        .iter()
        .find(|(ending, _)| before(word, ending).is_some())
    else {
        return;
    };
    let length = word.len() - ending.len();
    if measure(&word[..length]) > 0 {
        word.truncate(length);
        word.extend_from_slice(replacement.as_bytes());
    }
}

fn remove_last_ending(word: &mut Vec<u8>) {
    let Some(&ending) = LAST_ENDINGS
        .iter()
        .find(|ending| before(word, ending).is_some())
    else {
        return;
    };
    let length = word.len() - ending.len();
    let may_go = ending != "ion" || matches!(word[length - 1], b's' | b't');
    if may_go && measure(&word[..length]) > 1 {
        word.truncate(length);
    }
}

fn remove_final_e(word: &mut Vec<u8>) {
    let Some(rest) = before(word, "e") else {
        return;
    };
    if measure(rest) > 1 || (measure(rest) == 1 && !ends_short(rest)) {
        word.pop();
    }
}

fn undouble_final_l(word: &mut Vec<u8>) {
    if word.ends_with(b"ll") && measure(&word[..word.len() - 1]) > 1 {
        word.pop();
    }
}

/// The stem of a word that is in lower case.
pub fn stem(word: &str) -> Vec<u8> {
    let mut word = word.as_bytes().to_vec();
    if !STEMMED_LENGTHS.contains(&word.len()) {
        return word;
    }
    remove_plural(&mut word);
    remove_participle(&mut word);
    turn_y_into_i(&mut word);
    replace_ending(&mut word, DOUBLE_ENDINGS);
    replace_ending(&mut word, DERIVED_ENDINGS);
    remove_last_ending(&mut word);
    remove_final_e(&mut word);
    undouble_final_l(&mut word);
    word
}

#[cfg(test)]
mod tests {
    use sqlx::{Connection, SqliteConnection};

    use super::*;
    use crate::note::CONVENTIONS;
    use crate::text::plain_words;

    const ENDINGS: &str = "caresses ponies ties feed agreed plastered motoring sing conflated \
        troubled sized hopping falling filing happy sky relational conditional hesitancy digitizer \
        analogously vietnamization operator decisiveness sensibility triplicate formative \
        electrical goodness allowance replacement adoption opinion probate rate cease controlling \
        roll Петров";

    #[tokio::test]
    async fn stems_are_those_of_the_index() {
        let words = plain_words(&format!("{CONVENTIONS} {ENDINGS}"));
        let mut index = SqliteConnection::connect("sqlite::memory:").await.unwrap();
        let tables = "CREATE VIRTUAL TABLE words USING fts5 (body, tokenize = 'porter ascii');
                      CREATE VIRTUAL TABLE terms USING fts5vocab (words, instance)";
        sqlx::raw_sql(tables).execute(&mut index).await.unwrap();
        sqlx::query("INSERT INTO words VALUES ($1)")
            .bind(&words)
            .execute(&mut index)
            .await
            .unwrap();

        let terms: Vec<String> = sqlx::query_scalar("SELECT term FROM terms ORDER BY \"offset\"")
            .fetch_all(&mut index)
            .await
            .unwrap();
        assert_eq!(terms.len(), words.split(' ').count());
        for (word, term) in words.split(' ').zip(terms) {
            assert_eq!(String::from_utf8(stem(word)).unwrap(), term, "{word}");
        }
    }
}
