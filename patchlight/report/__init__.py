"""Pages and sentences for a study's authors."""
