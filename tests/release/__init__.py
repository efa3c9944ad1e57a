"""What each release promised, and the tools that freeze it. See docs/compatibility.md."""
