from graftd_daemon.rpc.startup import main

raise SystemExit(main())
