"""The user's own folder, in which embedded trials work so that what they write is kept, and keeping its edits out."""
