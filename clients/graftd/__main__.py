from graftd.cli import main

raise SystemExit(main())
