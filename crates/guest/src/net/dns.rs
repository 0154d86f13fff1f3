//! Answers every look-up with a made-up address, and remembers which name it stands for. No query leaves the guest.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// Made-up addresses are 198.19.x.y.
const PREFIX: [u8; 2] = [198, 19];
/// Past this many names the oldest address is used again.
const MAX_NAMES: u16 = 16_384;

#[derive(Default)]
pub struct Names {
    numbers: HashMap<String, u16>,
    names: HashMap<u16, String>,
    last: u16,
}

impl Names {
    pub fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query)
            .ok()
            .filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let question = query.questions.first()?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        let name = question.qname.to_string().to_ascii_lowercase();
        let address = match name.as_str() {
            _ if name.ends_with(".arpa") || name.ends_with(".invalid") => None,
            _ if name == "localhost" || name.ends_with(".localhost") => Some(Ipv4Addr::LOCALHOST),
            _ => Some(self.address_of(name)),
        };
        match address {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    60,
                    RData::A(address.into()),
                ));
            }
            Some(_) => {}
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&mut self, name: String) -> Ipv4Addr {
        let number = self.numbers.get(&name).copied().unwrap_or_else(|| {
            self.last = self.last % MAX_NAMES + 1;
            if let Some(old) = self.names.insert(self.last, name.clone()) {
                self.numbers.remove(&old);
            }
            self.numbers.insert(name, self.last);
            self.last
        });
        let [high, low] = number.to_be_bytes();
        Ipv4Addr::new(PREFIX[0], PREFIX[1], high, low)
    }

    /// The name that `address` stands for, or else the address as text.
    pub fn name_of(&self, address: Ipv4Addr) -> String {
        let [a, b, high, low] = address.octets();
        let name = self
            .names
            .get(&u16::from_be_bytes([high, low]))
            .filter(|_| [a, b] == PREFIX);
        name.cloned().unwrap_or_else(|| address.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use simple_dns::{Name, Question};

    fn ask(names: &mut Names, name: &str, kind: TYPE) -> Vec<Ipv4Addr> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        let reply = names.answer(&query.build_bytes_vec().unwrap()).unwrap();
        let answers = Packet::parse(&reply).unwrap().answers;
        answers
            .iter()
            .map(|record| {
                if let RData::A(a) = &record.rdata {
                    a.address.into()
                } else {
                    panic!()
                }
            })
            .collect()
    }

    #[test]
    fn an_address_leads_back_to_its_name() {
        let mut names = Names::default();
        let first = ask(&mut names, "Example.test", TYPE::A);
        assert_ne!(ask(&mut names, "other.test", TYPE::A), first);
        assert_eq!(ask(&mut names, "example.TEST", TYPE::A), first);
        assert_eq!(names.name_of(first[0]), "example.test");
        assert_eq!(names.name_of(Ipv4Addr::new(192, 0, 0, 1)), "192.0.0.1");
        assert!(ask(&mut names, "example.test", TYPE::AAAA).is_empty());
        assert_eq!(names.answer(b"nonsense"), None);
    }

    #[test]
    fn endless_look_ups_take_bounded_room() {
        let mut names = Names::default();
        for number in 0..40_000 {
            names.address_of(format!("{number}.test"));
        }
        assert_eq!(
            (names.names.len(), names.numbers.len()),
            (MAX_NAMES.into(), MAX_NAMES.into())
        );
    }
}
