//! Answers every look-up with a made-up address, and remembers which name it stands for. No query
//! leaves the guest.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// Made-up addresses are 198.19.x.y.
const PREFIX: [u8; 2] = [198, 19];
/// Past this many names the oldest address is used again.
const MAX_NAMES: u16 = 16_384;
const TTL_SECONDS: u32 = 60;

/// The names that have been looked up. Each has a number, which is the second half of its address.
#[derive(Default)]
pub struct Names {
    numbers: HashMap<String, u16>,
    names: HashMap<u16, String>,
    last_number: u16,
}

impl Names {
    /// The reply to a DNS packet, or `None` if the packet is no query.
    pub fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        if query.has_flags(PacketFlag::RESPONSE) {
            return None;
        }
        let question = query.questions.first()?;

        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());

        let name = question.qname.to_string().to_ascii_lowercase();
        match self.resolve(name) {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                let data = RData::A(address.into());
                let record =
                    ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data);
                reply.answers.push(record);
            }
            // The name exists, and has no record of any other type.
            Some(_) => {}
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn resolve(&mut self, name: String) -> Option<Ipv4Addr> {
        if name.ends_with(".arpa") || name.ends_with(".invalid") {
            return None;
        }
        if name == "localhost" || name.ends_with(".localhost") {
            return Some(Ipv4Addr::LOCALHOST);
        }
        let [high, low] = self.number_of(name).to_be_bytes();
        Some(Ipv4Addr::new(PREFIX[0], PREFIX[1], high, low))
    }

    /// The name's number. A new name is given the next one.
    fn number_of(&mut self, name: String) -> u16 {
        if let Some(&number) = self.numbers.get(&name) {
            return number;
        }
        let number = self.last_number % MAX_NAMES + 1;
        self.last_number = number;
        if let Some(evicted) = self.names.insert(number, name.clone()) {
            self.numbers.remove(&evicted);
        }
        self.numbers.insert(name, number);
        number
    }

    /// The name that `address` stands for, or else the address as text.
    pub fn name_of(&self, address: Ipv4Addr) -> String {
        let [first, second, high, low] = address.octets();
        if [first, second] == PREFIX
            && let Some(name) = self.names.get(&u16::from_be_bytes([high, low]))
        {
            return name.clone();
        }
        address.to_string()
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
            .map(|record| match &record.rdata {
                RData::A(a) => a.address.into(),
                other => panic!("unexpected record: {other:?}"),
            })
            .collect()
    }

    #[test]
    fn each_name_keeps_an_address_of_its_own() {
        let mut names = Names::default();
        let first = ask(&mut names, "Example.test", TYPE::A);
        assert_ne!(ask(&mut names, "other.test", TYPE::A), first);
        assert_eq!(ask(&mut names, "example.TEST", TYPE::A), first);
    }

    #[test]
    fn an_address_leads_back_to_its_name() {
        let mut names = Names::default();
        let addresses = ask(&mut names, "Example.test", TYPE::A);
        assert_eq!(names.name_of(addresses[0]), "example.test");
        assert_eq!(names.name_of(Ipv4Addr::new(192, 0, 0, 1)), "192.0.0.1");
    }

    #[test]
    fn no_name_has_an_ipv6_address() {
        assert!(ask(&mut Names::default(), "example.test", TYPE::AAAA).is_empty());
    }

    #[test]
    fn a_malformed_query_gets_no_answer() {
        assert_eq!(Names::default().answer(b"nonsense"), None);
    }

    #[test]
    fn endless_look_ups_take_bounded_room() {
        let mut names = Names::default();
        for number in 0..40_000 {
            names.number_of(format!("{number}.test"));
        }
        assert_eq!(names.names.len(), usize::from(MAX_NAMES));
        assert_eq!(names.numbers.len(), usize::from(MAX_NAMES));
    }
}
