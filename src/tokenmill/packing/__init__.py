"""From document lengths to the order of documents and the plan of rows. No token is moved here."""
