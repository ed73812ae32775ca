"""The supervisor of one rank: it carries out orders and reports what it sees."""
