"""Rules with a tested bound on disagreement, and audits of that disagreement on new rows."""
