<?xml version="1.0" encoding="UTF-8"?>
<event xmlns="urn:example:envelope">
  <program>scheduler</program>
  <sent>2030-01-31T08:00:00Z</sent>
  <body>
    <methodCall xmlns="urn:example:method-call">
      <class>Scheduler</class>
      <method>set_status</method>
      <param name="job_id"><int>7</int></param>
      <param name="status"><string>failed</string></param>
      <param name="seconds"><float>1.5</float></param>
    </methodCall>
  </body>
</event>
